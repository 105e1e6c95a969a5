// node-postgres. Runs the scenario named on the command line, and prints "passed" if it does.
"use strict";

const assert = require("node:assert/strict");
const { once } = require("node:events");
const pg = require("pg");
const Cursor = require("pg-cursor");

const CLIENTS = Number(process.env.CLIENTS);
const range = (length) => Array.from({ length }, (_, n) => n);

async function withEachClient(work) {
  const clients = range(CLIENTS).map(() => new pg.Client());
  await Promise.all(clients.map((client) => client.connect()));
  await Promise.all(clients.map(work));
  await Promise.all(clients.map((client) => client.end()));
}

const scenarios = {
  async pool(pool) {
    const insert = "INSERT INTO items (client, n) VALUES ($1, $2) RETURNING n";
    const results = await Promise.all(range(300).map((n) => pool.query(insert, [0, n])));
    assert.deepEqual(results.map((result) => result.rows[0].n), range(300));
    const [deleted, counted] = await pool.query("DELETE FROM items WHERE n < 100; SELECT count(*)::int FROM items");
    assert.deepEqual([deleted.rowCount, counted.rows], [100, [{ count: 200 }]]);
  },

  async named_statements() {
    await withEachClient(async (client, id) => {
      const query = (n) => client.query({ name: "same", text: `SELECT ${id} AS id, 100 / $1::int AS q`, values: [n] });
      // The first execution fails after its Parse has succeeded, which the driver remembers.
      for (const _ of range(10)) {
        await assert.rejects(query(0), { code: "22012" });
        assert.deepEqual((await query(4)).rows, [{ id, q: 25 }]);
      }
    });
  },

  async transactions(pool) {
    await withEachClient(async (client, id) => {
      await client.query(`SET application_name = 'client ${id}'`);
      for (const n of range(10)) {
        await client.query("BEGIN");
        await client.query("INSERT INTO items (client, n) VALUES ($1, $2)", [id, n]);
        if (n % 2) await assert.rejects(client.query("INSERT INTO items (n) VALUES ($1)", [-1]), { code: "23514" });
        assert.equal((await client.query("COMMIT")).command, n % 2 ? "ROLLBACK" : "COMMIT");
        assert.deepEqual((await client.query("SHOW application_name")).rows, [{ application_name: `client ${id}` }]);
      }
    });
    assert.deepEqual((await pool.query("SELECT count(*)::int FROM items")).rows, [{ count: CLIENTS * 5 }]);
  },

  async cursors() {
    await withEachClient(async (client, id) => {
      for (const pages of [1, 3, 6]) {
        const cursor = client.query(new Cursor("SELECT $1::int AS id, n FROM generate_series(0, 44) n", [id]));
        const rows = [];
        for (const _ of range(pages)) rows.push(...(await cursor.read(10)));
        await cursor.close();
        assert.deepEqual(rows, range(Math.min(45, pages * 10)).map((n) => ({ id, n })));
      }
    });
  },

  async notifications(pool) {
    await withEachClient(async (client, id) => {
      await client.query(`LISTEN channel${id}`);
      const heard = once(client, "notification");
      await pool.query("SELECT pg_notify($1, $2)", [`channel${id}`, `for ${id}`]);
      assert.equal((await heard)[0].payload, `for ${id}`);
    });
  },
};

async function main() {
  const pool = new pg.Pool();
  await pool.query("CREATE TABLE items (id serial PRIMARY KEY, client int, n int CHECK (n >= 0))");
  await scenarios[process.argv[2]](pool);
  await pool.end();
  console.log("passed");
}

main();
