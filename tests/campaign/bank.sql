-- Accounts that hold 100,000 between them, whatever moves, and a ledger of each move.
-- The marker is made here so that no statement of a client, which Postgres may log, contains it.
CREATE FUNCTION marker() RETURNS text IMMUTABLE RETURN reverse('EULAV-ETAVIRP');

-- `id` changes now and then, and `number` never does.
CREATE TABLE account (id bigserial PRIMARY KEY, number int UNIQUE NOT NULL, balance bigint NOT NULL, holder text DEFAULT marker());
CREATE TABLE card (
    code text PRIMARY KEY DEFAULT marker() || gen_random_uuid(),
    account_id bigint NOT NULL REFERENCES account ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE INDEX ON card (account_id);
CREATE TABLE transfer (id bigint PRIMARY KEY, payer int, payee int, amount bigint, memo text DEFAULT marker());
-- A test marks these in the graph. A transaction that is applied again takes the mark away.
CREATE TABLE canary (id bigint PRIMARY KEY, mark text);

INSERT INTO account (number, balance) SELECT generate_series(1, 100), 1000;
INSERT INTO card (account_id) SELECT id FROM account;

-- Opens the account again if it was closed.
CREATE FUNCTION credit(int, bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE account SET balance = balance + $2 WHERE number = $1;
    IF NOT FOUND THEN
        WITH opened AS (INSERT INTO account (number, balance) VALUES ($1, $2) RETURNING id)
        INSERT INTO card (account_id) SELECT id FROM opened;
    END IF;
END $$;

CREATE FUNCTION pay(id bigint, payer int, payee int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    amount bigint := id % 50 + 1;
BEGIN
    PERFORM credit(number, change) FROM (VALUES (payer, -amount), (payee, amount) ORDER BY 1) moves (number, change);
    INSERT INTO transfer VALUES (id, payer, payee, amount);
END $$;

CREATE FUNCTION pay_and_rekey(bigint, int, int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pay($1, $2, $3);
    UPDATE account SET id = DEFAULT WHERE number = $2;
END $$;

CREATE FUNCTION pay_all_and_close(id bigint, payer int, payee int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    amount bigint;
BEGIN
    DELETE FROM account WHERE number = payer RETURNING balance INTO amount;
    PERFORM credit(payee, coalesce(amount, 0));
    INSERT INTO transfer VALUES (id, payer, payee, coalesce(amount, 0));
END $$;

-- Too much for one request, and no part of it adds up without the rest.
CREATE FUNCTION open_many(count int) RETURNS void LANGUAGE sql AS $$
    INSERT INTO account (number, balance, holder)
    SELECT -n, CASE n WHEN 1 THEN 1 - count ELSE 1 END, repeat(marker(), 20) FROM generate_series(1, count) n
$$;

CREATE VIEW unbalanced AS
SELECT number FROM (
    SELECT generate_series(1, 100), 1000
    UNION ALL SELECT payer, -amount FROM transfer
    UNION ALL SELECT payee, amount FROM transfer
    UNION ALL SELECT number, -balance FROM account WHERE number > 0
) moves (number, amount)
GROUP BY number HAVING sum(amount) <> 0;
