-- Times are milliseconds since 1970. Each `body` is the JSON of the Rust type that is named with it.

-- HealthRecord, by a manifest's path or by ID@VERSION
CREATE TABLE health (skill BLOB PRIMARY KEY, body TEXT) STRICT, WITHOUT ROWID;

-- Release
CREATE TABLE releases (skill_id TEXT, version TEXT, digest TEXT, body TEXT, PRIMARY KEY (skill_id, version)) STRICT;

-- Aliases
CREATE TABLE aliases (skill_id TEXT PRIMARY KEY, body TEXT) STRICT;

-- How often the stable versions may have changed
CREATE TABLE edition (number INTEGER) STRICT;
INSERT INTO edition VALUES (0);

-- Embeddings, as little-endian f32, by the hashes of a model and of a text
CREATE TABLE vectors (model TEXT, text TEXT, vector BLOB, PRIMARY KEY (model, text)) STRICT;

-- Token
CREATE TABLE tokens (hash TEXT PRIMARY KEY, body TEXT) STRICT;

-- Claim
CREATE TABLE claims (slot TEXT PRIMARY KEY, execution_id TEXT, expires INTEGER, body TEXT) STRICT, WITHOUT ROWID;
CREATE INDEX claims_by_execution ON claims (execution_id);
CREATE INDEX claims_by_expiry ON claims (expires);

-- Results for duplicates and fallbacks. `position` counts the bytes that were ever kept, up to this one.
CREATE TABLE kept (key TEXT PRIMARY KEY, position INTEGER, time INTEGER, expires INTEGER, body TEXT) STRICT;
CREATE INDEX kept_by_position ON kept (position);
CREATE INDEX kept_by_expiry ON kept (expires);

-- What only one process is to do, once it has been done
CREATE TABLE done (key TEXT PRIMARY KEY, expires INTEGER) STRICT, WITHOUT ROWID;

-- Job. Until it has ended, it has its `input`, and no time when it `expires`.
CREATE TABLE jobs (id TEXT PRIMARY KEY, time INTEGER, expires INTEGER, size INTEGER, body TEXT, input BLOB) STRICT;
CREATE INDEX jobs_by_expiry ON jobs (expires, size);

-- RuleState, by a key for its rule
CREATE TABLE streaks (rule TEXT PRIMARY KEY, body TEXT) STRICT, WITHOUT ROWID;

-- The Record to write if a call that has begun never ends.
CREATE TABLE running (execution_id TEXT PRIMARY KEY, body TEXT) STRICT, WITHOUT ROWID;

-- Successes that have no record of their own, and are not yet in a count's.
CREATE TABLE tallies (skill_id TEXT, version TEXT, since INTEGER, count INTEGER, PRIMARY KEY (skill_id, version)) STRICT, WITHOUT ROWID;

-- Record. What a query goes by is read from the hashed text, so no edit of a column can hide a record.
-- `position` counts the log's bytes up to this one, and `attempts` is a list of Attempt.
CREATE TABLE audit (
    seq INTEGER PRIMARY KEY,
    chain TEXT NOT NULL DEFAULT '',
    position INTEGER NOT NULL,
    hash TEXT NOT NULL,
    body TEXT NOT NULL,
    attempts TEXT,
    time TEXT AS (body ->> 'time'),
    skill_id TEXT AS (body ->> 'skill_id'),
    execution_id TEXT AS (body ->> 'execution_id'),
    trace_id TEXT AS (body ->> 'trace_id')
) STRICT;
CREATE INDEX audit_by_time ON audit (time);
CREATE INDEX audit_by_skill ON audit (skill_id, time);
CREATE INDEX audit_by_execution ON audit (execution_id);
CREATE INDEX audit_by_trace ON audit (trace_id);
