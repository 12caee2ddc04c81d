-- The messages that wait for an output. `position` counts that output's bytes up to the end of this one.
CREATE TABLE outbox (output TEXT, position INTEGER, id TEXT, name TEXT, body TEXT, PRIMARY KEY (output, position)) STRICT;

-- Values that are chosen once and then shared by every process, such as a schedule's phase
CREATE TABLE choices (key TEXT PRIMARY KEY, body TEXT) STRICT, WITHOUT ROWID;
