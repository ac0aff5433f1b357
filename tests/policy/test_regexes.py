import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.policy.admission import Refused
from proxy.policy.regexes import Regex
from proxy.policy.routing import Router
from proxy.policy.settings import Match

SLOW = "|^(a|aa)+b"  # hours for a backtracking search
MANY = "a" * 200
PARTS = [
    r"\d",
    r"\w+",
    r"\s",
    r"\b",
    "a{,2}",
    "(?i:B)",
    "[^/]*",
    "$",
    r"\Z",
    "^",
    ".",
    "é",
    "(?!c)",
]


@pytest.mark.parametrize(("ending", "found"), [("", False), (".jsonx", False), (".json", True)])
def test_a_long_path_gets_the_right_answer_in_time(ending, found):
    assert Regex(r"/.*/.*/.*\.json$").found_in("/" * 60_000 + ending) is found


def test_a_path_that_cannot_be_matched_in_time_is_refused_and_not_routed_elsewhere():
    router = Router([(Match(regex=Regex("^/(?!x)(a|aa)+$")), "first"), (Match(), "other")])
    with pytest.raises(Refused) as refusal:
        router.find("GET", f"/{MANY}!", "", {})
    assert refusal.value.status == 414
    assert router.find("GET", "/aaa", "", {}) == "first"


@pytest.mark.parametrize("part", PARTS)
def test_a_pattern_that_was_once_slow_still_means_what_it_does_in_python(part):
    regex = Regex(f"1{part}{SLOW}")
    regex.found_in(MANY + "!b")

    @given(st.text("1aB/ \n\x0bé٣c", max_size=5))
    def agrees(text):
        assert regex.found_in(text) is bool(re.search(regex.pattern, text))

    agrees()
