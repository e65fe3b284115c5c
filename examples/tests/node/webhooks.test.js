import assert from "node:assert/strict";
import { test } from "node:test";
import { Webhook } from "standardwebhooks";
import { setting } from "./support.js";

const url = setting("SERVER_URL");
const sender = new Webhook(setting("WEBHOOK_SECRET"));
const stranger = new Webhook(`whsec_${btoa("some other secret, just as long")}`);

async function deliver(route, id, event, { signers = [sender], at = new Date(), change } = {}) {
  const body = JSON.stringify(event);
  const headers = {
    "webhook-id": id,
    "webhook-timestamp": Math.floor(at / 1000),
    "webhook-signature": signers.map((signer) => signer.sign(id, at, body)).join(" "),
  };
  const init = { method: "POST", headers, body: change?.(body) ?? body };
  const response = await fetch(`${url}/webhooks/${route}`, init);
  await response.text();
  return `${response.status}${response.headers.has("idempotent-replayed") ? " replayed" : ""}`;
}

async function activity(invoice) {
  const { events, receipts } = await (await fetch(`${url}/activity`)).json();
  const count = (lines) => lines.filter((line) => line.endsWith(invoice)).length;
  return { events: count(events), receipts: count(receipts) };
}

test("a repeated webhook-id is handled once, even with a changed body", async () => {
  assert.equal(await deliver("payments", "msg_a", { invoice_id: "inv_a", try: 1 }), "204");
  assert.equal(await deliver("payments", "msg_a", { invoice_id: "inv_a", try: 2 }), "204 replayed");
  assert.deepEqual(await activity("inv_a"), { events: 1, receipts: 1 });
});

test("a repeated id in the body is handled once, whatever the header says", async () => {
  const event = { id: "evt_b", invoice_id: "inv_b" };
  assert.equal(await deliver("invoices", "msg_b1", event), "204");
  assert.equal(await deliver("invoices", "msg_b2", event), "204 replayed");
  assert.deepEqual(await activity("inv_b"), { events: 1, receipts: 1 });
});

for (const route of ["payments", "invoices"]) {
  test(`a forged delivery to ${route} neither blocks the real one nor gets its replay`, async () => {
    const event = { id: "evt_c", invoice_id: `inv_${route}` };
    const forgeries = [
      { signers: [stranger] },
      { signers: [] },
      { change: (body) => body.replace("inv_", "inv_other_") },
      { at: new Date(Date.now() - 600_000) },
      { at: new Date(Date.now() + 600_000) },
    ];
    for (const real of ["204", "204 replayed"]) {
      for (const forgery of forgeries) assert.equal(await deliver(route, "msg_c", event, forgery), "401");
      assert.equal(await deliver(route, "msg_c", event), real);
    }
    assert.deepEqual(await activity(route), { events: 1, receipts: 1 });
  });
}

test("one good signature among several is enough", async () => {
  const signers = [stranger, sender];
  assert.equal(await deliver("payments", "msg_d", { invoice_id: "inv_d" }, { signers }), "204");
});

test("ten different events for one invoice, at once, send one receipt", async () => {
  const deliveries = Array.from({ length: 10 }, (_, n) =>
    deliver(n % 2 ? "payments" : "invoices", `msg_e${n}`, { id: `evt_e${n}`, invoice_id: "inv_e" }),
  );
  assert.deepEqual(await Promise.all(deliveries), Array(10).fill("204"));
  assert.deepEqual(await activity("inv_e"), { events: 10, receipts: 1 });
});
