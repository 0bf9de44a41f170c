// pgweir from Node, with nothing but SQL. Usage: PGWEIR_DSN=... node checkout.js
import pg from "pg";

const pool = new pg.Pool({ connectionString: process.env.PGWEIR_DSN });
const CONFLICTS = new Set(["40001", "40P01"]);

// Runs `work` in a transaction, and again from the start after a conflict.
async function transaction(work) {
  const client = await pool.connect();
  try {
    for (let attempt = 1; ; attempt++) {
      try {
        await client.query("begin isolation level repeatable read");
        const result = await work(client);
        await client.query("commit");
        return result;
      } catch (error) {
        await client.query("rollback");
        if (!CONFLICTS.has(error.code) || attempt === 50) throw error;
        await new Promise((resume) => setTimeout(resume, Math.random() * 10 * attempt));
      }
    }
  } finally {
    client.release();
  }
}

// The charge and the job commit together, or not at all.
function checkout(order) {
  return transaction(async (client) => {
    const { rows } = await client.query(
      "select ok from weir.try_deduct_credits($1, $2, idempotency_key => $3)",
      ["user:1", 30, `order:${order}`],
    );
    if (rows[0].ok) await client.query("select weir.enqueue_job('ship', $1)", [{ order }]);
    return rows[0].ok;
  });
}

await pool.query("select weir.add_credits('user:1', 100)");
const results = await Promise.all(Array.from({ length: 20 }, (_, order) => checkout(order)));
console.log(`${results.filter(Boolean).length} of 20 orders were paid`);

// The plain form raises. DETAIL is JSON with the figures, and a savepoint contains the error.
await transaction(async (client) => {
  await client.query("savepoint attempt");
  try {
    await client.query("select weir.deduct_credits('user:1', 30)");
  } catch (error) {
    if (error.code !== "WR001") throw error;
    console.log(`refused: ${JSON.parse(error.detail).available} available`);
    await client.query("rollback to savepoint attempt");
  }
  await client.query("select weir.deduct_credits('user:1', 4)");
});
await pool.end();
