from tests.deliveries.support import accepted, settled

MOUNTED = [{"name": "in", "match": {"prefix": "/in"}, "strip_prefix": "on"}]


async def test_a_delivery_goes_to_the_url_as_written(upstream, delivering, store):
    receiver = await upstream()
    service = await delivering(receiver.url + "/webhooks?code=s3cr3t", routes=MOUNTED)
    for route, target in [("default", "/"), ("in", "/in?a"), ("in", "/in/")]:
        await accepted(service, target=target)
        await settled(service, route)
    sent = ["/webhooks?code=s3cr3t", "/webhooks?code=s3cr3t&a", "/webhooks/?code=s3cr3t"]
    assert [each.target for each in receiver.requests] == sent
    assert not any(b"s3cr3t" in file.read_bytes() for file in store.parent.iterdir())
