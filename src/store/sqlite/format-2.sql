-- From this format on, each `expires` is a time of the store's own clock, and not of the wall clock.

-- SteadyClock, or nothing until the first write
CREATE TABLE clock (body TEXT NOT NULL) STRICT;
INSERT INTO clock VALUES ('');

-- When the record was written, by that clock. A record from format 1 has only its `time`.
ALTER TABLE audit ADD COLUMN written INTEGER;
