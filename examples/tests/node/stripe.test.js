import assert from "node:assert/strict";
import { test } from "node:test";
import Stripe from "stripe";
import { setting } from "./support.js";

const stripe = new Stripe("sk_test_loopback", {
  protocol: "http",
  host: "127.0.0.1",
  port: setting("SERVER_PORT"),
  telemetry: false,
});

// The proxy in front of the server loses the first response.
test("the SDK's own retry gets the first charge back", async () => {
  const charge = await stripe.charges.create({ amount: 2000, currency: "eur" });
  assert.equal(charge.id, "ch_1");
  assert.equal(charge.lastResponse.headers["idempotent-replayed"], "true");
});

test("a reused key makes the SDK throw", async () => {
  const charge = (amount) => stripe.charges.create({ amount, currency: "eur" }, { idempotencyKey: "k1" });
  await charge(500);
  await assert.rejects(charge(900), { statusCode: 422, rawType: "idempotency_key_reused" });
});
