"""The store's format. Any change here is a new VERSION, and must still open the older ones."""

from enum import StrEnum, auto

APPLICATION_ID = int.from_bytes(b"RPxy")
VERSION = 1
ATTEMPTS_KEPT = 1000  # for one delivery; only a very short backoff gets that far


class State(StrEnum):
    WAITING = auto()
    DELIVERED = auto()
    DEAD = auto()


class Reason(StrEnum):
    """Why a delivery is a dead letter."""

    REFUSED = auto()
    EXPIRED = auto()
    DAMAGED = auto()


SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};

CREATE TABLE deliveries (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    route TEXT NOT NULL,
    method TEXT NOT NULL,
    path TEXT NOT NULL,
    size INTEGER NOT NULL,
    key BLOB,
    fingerprint BLOB,
    state TEXT NOT NULL DEFAULT 'waiting',
    reason TEXT,
    accepted_at REAL NOT NULL,
    queued_at REAL NOT NULL,
    due_at REAL,
    finished_at REAL,
    attempts INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    last_wait REAL
);
CREATE UNIQUE INDEX by_key ON deliveries (key) WHERE key IS NOT NULL;
CREATE INDEX by_due ON deliveries (route, due_at) WHERE state = 'waiting';
CREATE INDEX by_age ON deliveries (route, queued_at) WHERE state = 'waiting';
CREATE INDEX by_end ON deliveries (finished_at) WHERE finished_at IS NOT NULL;

CREATE TABLE requests (
    seq INTEGER PRIMARY KEY,
    peer TEXT,
    forwarded INTEGER NOT NULL,
    chunked INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    head BLOB NOT NULL,
    body BLOB NOT NULL
);

CREATE TABLE attempts (
    seq INTEGER NOT NULL,
    number INTEGER NOT NULL,
    at REAL NOT NULL,
    duration REAL NOT NULL,
    result TEXT NOT NULL,
    PRIMARY KEY (seq, number)
) WITHOUT ROWID;

CREATE TABLE totals (
    route TEXT NOT NULL,
    state TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (route, state)
) WITHOUT ROWID;

CREATE TRIGGER added AFTER INSERT ON deliveries BEGIN
    INSERT INTO totals VALUES (new.route, new.state, 1)
        ON CONFLICT (route, state) DO UPDATE SET count = count + 1;
END;

CREATE TRIGGER moved AFTER UPDATE OF route, state ON deliveries
WHEN new.route != old.route OR new.state != old.state BEGIN
    UPDATE totals SET count = count - 1 WHERE route = old.route AND state = old.state;
    INSERT INTO totals VALUES (new.route, new.state, 1)
        ON CONFLICT (route, state) DO UPDATE SET count = count + 1;
    DELETE FROM requests WHERE seq = new.seq AND new.state = 'delivered';
END;

CREATE TRIGGER removed AFTER DELETE ON deliveries BEGIN
    UPDATE totals SET count = count - 1 WHERE route = old.route AND state = old.state;
    DELETE FROM requests WHERE seq = old.seq;
    DELETE FROM attempts WHERE seq = old.seq;
END;

CREATE TRIGGER attempted AFTER INSERT ON attempts BEGIN
    UPDATE deliveries SET attempts = new.number WHERE seq = new.seq;
    DELETE FROM attempts WHERE seq = new.seq AND number = new.number - {ATTEMPTS_KEPT};
END;
"""
