-- What ramal knows of branches. The rows that they hold are in ramal_store, in tables made on first use.
-- The backend reads most of these tables by column position, and keeps up exactly the indexes given here.

CREATE SCHEMA ramal_store;
COMMENT ON SCHEMA ramal_store IS 'The rows of branches. Grant no one access: it would show and open all branches';

CREATE SEQUENCE ramal.branch_id;

CREATE TABLE ramal.branch (
    id bigint PRIMARY KEY,
    -- Tags the branch's rows and log. A rebase builds new ones under a new number.
    content bigint NOT NULL,
    owner regrole NOT NULL,
    track_reads boolean NOT NULL,
    -- The merge's real writes could differ from the branch's, and are kept under the negated content number.
    observed boolean NOT NULL DEFAULT false,
    name text COLLATE "C" NOT NULL,
    status text NOT NULL DEFAULT 'open' CHECK (status IN ('open', 'proposed', 'merged', 'rejected', 'discarded')),
    -- Why the log cannot be replayed as it was written.
    problem text,
    digest text,
    proposed_by regrole,
    proposer_login regrole,
    proposed_at timestamptz,
    proposal_reason text,
    decided_by regrole,
    decided_at timestamptz,
    decision_reason text,
    created_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    forked_from text,
    metadata jsonb NOT NULL
);
CREATE INDEX branch_by_name ON ramal.branch (name, id);
CREATE UNIQUE INDEX branch_unfinished ON ramal.branch (name) WHERE status IN ('open', 'proposed');

-- The tables in whose storage a branch has rows. Concurrent transactions may each add the same one.
CREATE TABLE ramal.branch_table (
    content bigint NOT NULL,
    relation regclass NOT NULL,
    written boolean NOT NULL,
    -- The write inserted a row that is its own shadow.
    created boolean NOT NULL
);
CREATE INDEX branch_table_key ON ramal.branch_table (content, relation);
ALTER TABLE ramal.branch_table REPLICA IDENTITY FULL;

-- One row for each kind of write in a statement: an upsert has two. `seq` numbers run through a transaction.
CREATE TABLE ramal.log_statement (
    content bigint NOT NULL,
    txn bigint NOT NULL,
    at timestamptz NOT NULL,
    entries bigint NOT NULL,
    settings bigint NOT NULL,
    step integer NOT NULL,
    first_seq integer NOT NULL,
    last_seq integer NOT NULL,
    actor regrole NOT NULL,
    target regclass,
    checked_as regrole,
    via regclass,
    op smallint NOT NULL,
    nested boolean NOT NULL,
    selects boolean NOT NULL,
    triggered boolean NOT NULL,
    action text NOT NULL,
    assigned text[] NOT NULL,
    -- Columns that main has gained since, which an insert leaves to their defaults.
    added text[],
    relations regclass[] NOT NULL,
    CONSTRAINT log_statement_key PRIMARY KEY (content, txn, step)
);

-- A transaction's position is above that of each one whose writes it could have seen.
CREATE TABLE ramal.log_commit (
    content bigint NOT NULL,
    position bigint NOT NULL,
    -- A running total for the branch.
    tracked_reads bigint NOT NULL,
    txn bigint,
    actor regrole
);
CREATE INDEX log_commit_key ON ramal.log_commit (content, position);
ALTER TABLE ramal.log_commit REPLICA IDENTITY FULL;

-- The settings that statements ran under. They can be secret, and go when the branch finishes.
CREATE TABLE ramal.log_settings (
    content bigint NOT NULL,
    id bigint NOT NULL,
    settings text[] NOT NULL,
    CONSTRAINT log_settings_key PRIMARY KEY (content, id)
);

CREATE TABLE ramal.storage (
    relation regclass CONSTRAINT storage_key PRIMARY KEY,
    prefix text NOT NULL,
    key text[] NOT NULL
);

-- Not dumped: a restore loads data before it builds indexes. Twin indexes that are not listed are built again.
CREATE TABLE ramal.twin_index (original oid CONSTRAINT twin_index_key PRIMARY KEY, twin text NOT NULL, relation oid NOT NULL);

CREATE TABLE ramal.confined_role (role regrole CONSTRAINT confined_role_key PRIMARY KEY);
CREATE TABLE ramal.passthrough (relation regclass CONSTRAINT passthrough_key PRIMARY KEY);

SELECT pg_catalog.pg_extension_config_dump('ramal.branch_id', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.branch', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.branch_table', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.log_statement', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.log_commit', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.log_settings', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.storage', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.confined_role', '');
SELECT pg_catalog.pg_extension_config_dump('ramal.passthrough', '');

CREATE FUNCTION ramal.capture() RETURNS trigger LANGUAGE c AS 'MODULE_PATHNAME', 'ramal_capture';
COMMENT ON FUNCTION ramal.capture IS 'Internal: sees each row before and after the BEFORE triggers of a table';
REVOKE ALL ON FUNCTION ramal.capture FROM PUBLIC;

CREATE FUNCTION ramal.notify(text, text) RETURNS void PARALLEL RESTRICTED LANGUAGE c AS 'MODULE_PATHNAME', 'ramal_notify';
COMMENT ON FUNCTION ramal.notify IS 'Internal: stands in for pg_notify, and sends nothing from a branch';
