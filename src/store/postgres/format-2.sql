-- The changes of ../sqlite/format-2.sql, which says what each is for.

CREATE TABLE clock (body text NOT NULL);
INSERT INTO clock VALUES ('');

ALTER TABLE audit ADD COLUMN written bigint;
