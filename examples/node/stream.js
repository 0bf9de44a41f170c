// A streaming API that bills each token, with nothing but SQL.
// Usage: PGWEIR_DSN=... PORT=8000 node stream.js
//        curl -N -H 'Authorization: Bearer demo' 'localhost:8000/?tokens=100'
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";

const CALLERS = new Map([["Bearer demo", { owner: "org:1", key: "key:1" }]]);
const CONFLICTS = new Set(["40001", "40P01"]);
const MOST_TOKENS = 500;
const TOKEN_MS = 50;
const REPORT_MS = 1500;
const STREAM_MS = 45_000; // A stream ends before its ticket lapses, so nothing need renew that.
const TICKET_TTL = "1 minute";

const pool = new pg.Pool({
  connectionString: process.env.PGWEIR_DSN,
  connectionTimeoutMillis: 5000,
  query_timeout: 5000,
});
pool.on("error", (error) => console.error(`lost an idle connection: ${error.message}`));

// Runs one statement, which commits by itself, and runs it again after a conflict.
async function call(sql, ...values) {
  for (let attempt = 1; ; attempt++) {
    try {
      return (await pool.query(sql, values)).rows[0];
    } catch (error) {
      if (!CONFLICTS.has(error.code) || attempt === 20) throw error;
      await sleep(Math.random() * 10 * attempt);
    }
  }
}

// Reserves the most that the request can cost, with one of the key's requests and streams.
function admit({ owner, key }, tokens) {
  const needs = {
    credits: { owner, amount: tokens, spender: [key] },
    rates: [{ key: `requests:${key}`, max_hits: 60, per: "1 minute" }],
    leases: [{ key: `streams:${key}`, slots: 2 }],
  };
  return call("select * from weir.try_admit($1, $2, description => 'stream')", needs, TICKET_TTL);
}

// The denials' messages name keys and figures, so the client gets only the first code.
function refuse(response, { denials: [{ code }], retry_at }) {
  // A slot's `retry_at` is when a crashed holder would lose it. A live one may end at any moment.
  const seconds = code === "lease_held" ? 1 : retry_at && (retry_at - Date.now()) / 1000;
  if (seconds !== null) response.setHeader("Retry-After", Math.max(Math.ceil(seconds), 1));
  answer(response, ["insufficient_credits", "budget_exceeded"].includes(code) ? 402 : 429, code);
}

function answer(response, status, code) {
  response.writeHead(status, { "Content-Type": "application/json" }).end(JSON.stringify({ code }));
}

// Stands in for a model.
async function* generate(tokens, signal) {
  for (let n = 1; n <= tokens; n++) yield await sleep(TOKEN_MS, `token ${n}\n`, { signal });
}

// Keeps the total on the ticket, where it is charged even if this process is killed.
function startReporting(ticket, usage) {
  let isBusy = false;
  return setInterval(async () => {
    if (isBusy || usage.used === usage.saved) return;
    const { used } = usage;
    isBusy = true;
    try {
      await call("select from weir.report_usage($1, $2)", ticket, used);
      usage.saved = used;
    } catch (error) {
      console.error(`could not report: ${error.message}`); // The next report makes up for it.
    }
    isBusy = false;
  }, REPORT_MS);
}

async function settle({ ticket, hold_id }, { owner, key }, usage) {
  try {
    const bill = await call("select * from weir.settle_admission($1, $2)", ticket, usage.used);
    // Pending means that the owner was busy. The usage is stored, and the database will charge it.
    console.log(bill.pending ? `pending ${usage.used}` : `charged ${bill.charged}`);
  } catch (error) {
    console.error(`could not settle: ${error.message}`);
    if (usage.used === usage.saved) return;
    // This is for `pgweir credits record-lost-usage`. A ticket's first half is no secret.
    const work = { hold_id: Number(hold_id), idempotency_key: ticket.slice(0, 32) };
    const lost = { owner, spender: [key], used: usage.used, occurred_at: new Date() };
    console.error(JSON.stringify({ ...lost, ...work }));
  }
}

async function serve(request, response, signal) {
  const caller = CALLERS.get(request.headers.authorization);
  const tokens = Number(new URLSearchParams(request.url.split("?")[1]).get("tokens"));
  if (!caller) return answer(response, 401, "unknown_key");
  if (!Number.isInteger(tokens) || tokens < 1 || tokens > MOST_TOKENS) {
    return answer(response, 400, "invalid_tokens");
  }
  const admission = await admit(caller, tokens);
  if (!admission.ok) return refuse(response, admission);

  const usage = { used: 0, saved: 0 };
  const reporting = startReporting(admission.ticket, usage);
  try {
    response.writeHead(200, { "Content-Type": "text/plain" });
    for await (const token of generate(tokens, signal)) {
      const hasRoom = response.write(token);
      usage.used++;
      if (!hasRoom) await once(response, "drain", { signal });
    }
  } catch (error) {
    if (!signal.aborted) throw error;
  } finally {
    clearInterval(reporting);
    response.end();
    await settle(admission, caller, usage);
  }
}

// Each request in progress, with what stops it: a hang-up, its deadline, or SIGTERM.
const running = new Map();

const server = createServer((request, response) => {
  if (!server.listening) return answer(response, 503, "unavailable");
  const stop = new AbortController();
  const deadline = setTimeout(() => stop.abort(), STREAM_MS);
  response.on("close", () => stop.abort());
  const served = serve(request, response, stop.signal).catch((error) => {
    console.error(`could not serve: ${error.message}`);
    if (!response.headersSent) answer(response, 503, "unavailable");
  });
  running.set(stop, served);
  served.then(() => {
    clearTimeout(deadline);
    running.delete(stop);
  });
});

async function shutDown() {
  if (!server.listening) return;
  server.close();
  for (const stop of running.keys()) stop.abort();
  await Promise.all(running.values());
  server.closeAllConnections();
  await pool.end();
}

process.on("SIGTERM", shutDown).on("SIGINT", shutDown);
server.listen(Number(process.env.PORT ?? 8000), "127.0.0.1", () => {
  console.log(`listening on port ${server.address().port}`);
});
