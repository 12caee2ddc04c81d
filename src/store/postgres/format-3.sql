-- The tables of ../sqlite/format-3.sql, which says what each is for.

CREATE TABLE outbox (output text COLLATE "C", position bigint, id text, name text, body text, PRIMARY KEY (output, position));
CREATE TABLE choices (key text COLLATE "C" PRIMARY KEY, body text);
