-- The tables of ../sqlite/format-1.sql, which says what each is for, and `contents`.

-- A body as jsonb, which cannot hold a NUL.
CREATE FUNCTION facts(body text) RETURNS jsonb LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$ SELECT replace(body, E'\\u0000', E'\\ufffd')::jsonb $$;

CREATE TABLE health (skill bytea PRIMARY KEY, body text);
CREATE TABLE releases (skill_id text COLLATE "C", version text, digest text, body text, PRIMARY KEY (skill_id, version));
CREATE TABLE aliases (skill_id text COLLATE "C" PRIMARY KEY, body text);
CREATE TABLE edition (number bigint);
INSERT INTO edition VALUES (0);
CREATE TABLE vectors (model text, text text, vector bytea, PRIMARY KEY (model, text));
CREATE TABLE tokens (hash text PRIMARY KEY, body text);

-- Each published folder, as a tar archive in parts
CREATE TABLE contents (digest text, part bigint, bytes bytea, PRIMARY KEY (digest, part));

CREATE TABLE claims (slot text COLLATE "C" PRIMARY KEY, execution_id text COLLATE "C", expires bigint, body text);
CREATE INDEX claims_by_execution ON claims (execution_id);
CREATE INDEX claims_by_expiry ON claims (expires);

CREATE TABLE kept (key text COLLATE "C" PRIMARY KEY, position bigint, time bigint, expires bigint, body text);
CREATE INDEX kept_by_position ON kept (position);
CREATE INDEX kept_by_expiry ON kept (expires);

CREATE TABLE done (key text PRIMARY KEY, expires bigint);
CREATE TABLE jobs (id text COLLATE "C" PRIMARY KEY, time bigint, expires bigint, size bigint, body text, input bytea);
CREATE INDEX jobs_by_expiry ON jobs (expires, size);
CREATE TABLE streaks (rule text PRIMARY KEY, body text);
CREATE TABLE running (execution_id text COLLATE "C" PRIMARY KEY, body text);
CREATE TABLE tallies (skill_id text, version text, since bigint, count bigint, PRIMARY KEY (skill_id, version));

-- Each node has a chain. `id` orders the records of all of them, and is no part of any.
CREATE TABLE audit (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    seq bigint NOT NULL,
    chain text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    hash text NOT NULL,
    body text NOT NULL,
    attempts text,
    time text COLLATE "C" GENERATED ALWAYS AS (facts(body) ->> 'time') STORED,
    skill_id text COLLATE "C" GENERATED ALWAYS AS (facts(body) ->> 'skill_id') STORED,
    execution_id text COLLATE "C" GENERATED ALWAYS AS (facts(body) ->> 'execution_id') STORED,
    trace_id text COLLATE "C" GENERATED ALWAYS AS (facts(body) ->> 'trace_id') STORED,
    UNIQUE (chain, seq)
);
CREATE INDEX audit_by_time ON audit (time);
CREATE INDEX audit_by_skill ON audit (skill_id, time);
CREATE INDEX audit_by_execution ON audit (execution_id);
CREATE INDEX audit_by_trace ON audit (trace_id);
