"""A PostgreSQL store's tables. They have a schema of their own, as the database may be an app's."""

SCHEMA = "retry_proxy"

# Queues churn, so they are vacuumed after a tenth of the usual share of changes.
_CHURNS = "autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000"

TABLES = f"""
CREATE TABLE deliveries (
    seq BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id TEXT COLLATE "C" NOT NULL UNIQUE,
    route TEXT COLLATE "C" NOT NULL,
    endpoint TEXT COLLATE "C" NOT NULL,
    method TEXT NOT NULL,
    path TEXT NOT NULL,
    size INTEGER NOT NULL,
    key BYTEA,
    fingerprint BYTEA,
    bare_key BYTEA,
    weight INTEGER NOT NULL,
    state TEXT COLLATE "C" NOT NULL DEFAULT 'waiting',
    reason TEXT,
    accepted_at FLOAT8 NOT NULL,
    queued_at FLOAT8 NOT NULL,
    due_at FLOAT8,
    finished_at FLOAT8,
    attempts INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    last_wait FLOAT8,
    leased_by BIGINT,
    leased_until FLOAT8
) WITH (fillfactor = 85, {_CHURNS});
CREATE UNIQUE INDEX by_key ON deliveries (key) WHERE key IS NOT NULL;
CREATE INDEX by_due ON deliveries (route, endpoint, due_at) WHERE state = 'waiting';
CREATE INDEX by_age ON deliveries (route, queued_at) WHERE state = 'waiting';
CREATE INDEX by_end ON deliveries (state, finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX by_endpoint ON deliveries (endpoint, seq) WHERE endpoint != '';
CREATE INDEX by_bare_key ON deliveries (bare_key, seq) WHERE bare_key IS NOT NULL;

CREATE TABLE requests (
    seq BIGINT PRIMARY KEY,
    peer TEXT,
    forwarded BOOLEAN NOT NULL,
    chunked BOOLEAN NOT NULL,
    checksum BIGINT NOT NULL,
    head BYTEA NOT NULL,
    body BYTEA NOT NULL
) WITH ({_CHURNS});
-- Not compressed, so that a piece can be read alone.
ALTER TABLE requests ALTER body SET STORAGE EXTERNAL;

CREATE TABLE attempts (
    seq BIGINT NOT NULL,
    number INTEGER NOT NULL,
    at FLOAT8 NOT NULL,
    duration FLOAT8 NOT NULL,
    result TEXT NOT NULL,
    answer BYTEA NOT NULL,
    PRIMARY KEY (seq, number)
);

CREATE TABLE totals (
    route TEXT COLLATE "C" NOT NULL,
    state TEXT COLLATE "C" NOT NULL,
    part INTEGER NOT NULL,
    count BIGINT NOT NULL,
    weight BIGINT NOT NULL,
    PRIMARY KEY (route, state, part)
) WITH (fillfactor = 20);

CREATE TABLE endpoints (
    id TEXT COLLATE "C" PRIMARY KEY,
    url TEXT NOT NULL,
    secrets TEXT NOT NULL,
    headers TEXT NOT NULL,
    revision BIGINT NOT NULL,
    updated_at FLOAT8 NOT NULL,
    disabled_at FLOAT8
);

CREATE TABLE answers (
    key BYTEA PRIMARY KEY,
    fingerprint BYTEA NOT NULL,
    ticket BIGINT NOT NULL,
    leased_by BIGINT NOT NULL,
    leased_until FLOAT8 NOT NULL,
    expires_at FLOAT8 NOT NULL,
    fate TEXT NOT NULL,
    status INTEGER NOT NULL DEFAULT 0,
    head BYTEA,
    body BYTEA,
    trailers BYTEA
) WITH ({_CHURNS});
CREATE INDEX by_expiry ON answers (expires_at);

-- Logical replication refuses to update a table that has no primary key.
CREATE TABLE store (version INTEGER PRIMARY KEY, skew FLOAT8 NOT NULL, marked FLOAT8 NOT NULL);
INSERT INTO store VALUES (2, 0, 0);

CREATE FUNCTION wall_time() RETURNS FLOAT8 LANGUAGE sql
    AS 'SELECT CAST(extract(epoch FROM clock_timestamp()) AS FLOAT8)';
"""
