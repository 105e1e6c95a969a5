-- One of each kind of object that pg_dump and psql treat in a way of its own.
CREATE SCHEMA sales;
CREATE TYPE sales.state AS ENUM ('open', 'paid');
CREATE DOMAIN sales.amount AS numeric(10, 2) CHECK (VALUE >= 0);

CREATE TABLE customers (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text UNIQUE, profile jsonb, photo bytea);
COMMENT ON TABLE customers IS 'It''s naïve; with a \ too';
GRANT SELECT ON customers TO tenant;

CREATE TABLE sales.orders (
    id serial,
    customer int REFERENCES customers,
    state sales.state DEFAULT 'open',
    total sales.amount,
    placed timestamptz,
    PRIMARY KEY (id)
) PARTITION BY HASH (id);
CREATE TABLE sales.orders_0 PARTITION OF sales.orders FOR VALUES WITH (MODULUS 3, REMAINDER 0);
CREATE TABLE sales.orders_1 PARTITION OF sales.orders FOR VALUES WITH (MODULUS 3, REMAINDER 1);
CREATE TABLE sales.orders_2 PARTITION OF sales.orders FOR VALUES WITH (MODULUS 3, REMAINDER 2);
CREATE INDEX ON sales.orders (customer);

CREATE FUNCTION trim_name() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.name := trim(NEW.name); RETURN NEW; END$$;
CREATE TRIGGER trim_name BEFORE INSERT ON customers FOR EACH ROW EXECUTE FUNCTION trim_name();

INSERT INTO customers (name, profile, photo)
SELECT ' customer ' || n, jsonb_build_object('note', E'tab\t, é'), sha256(n::text::bytea) FROM generate_series(1, 200) n;
INSERT INTO sales.orders (customer, total, placed)
SELECT n % 200 + 1, n / 7.0, timestamptz '2020-01-01 00:00Z' + n * interval '1 hour' FROM generate_series(1, 1000) n;

CREATE VIEW sales.unpaid AS SELECT * FROM sales.orders WHERE state = 'open';
CREATE MATERIALIZED VIEW sales.totals AS SELECT customer, sum(total) FROM sales.orders GROUP BY customer;
SELECT lo_from_bytea(424242, convert_to(repeat('large object ', 5000), 'UTF8'));
