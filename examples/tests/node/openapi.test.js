import assert from "node:assert/strict";
import { test } from "node:test";
import { Validator } from "@seriousme/openapi-schema-validator";
import { setting } from "./support.js";

const document = await (await fetch(`${setting("SERVER_URL")}/openapi.json`)).json();

test("the document is valid OpenAPI, and its references resolve", async () => {
  const validator = new Validator();
  assert.deepEqual(await validator.validate(structuredClone(document)), { valid: true });
  const { content } = validator.resolveRefs().paths["/invoices"].post.requestBody;
  assert.ok(content["application/json"].schema.properties.amount);
});

test("the validator notices a fault in what the attribute adds", async () => {
  const broken = structuredClone(document);
  broken.paths["/invoices"].post.parameters[0].in = "nowhere";
  assert.equal((await new Validator().validate(broken)).valid, false);
});

test("each protected operation has the key, the replay mark and the refusals, beside its own", () => {
  for (const [path, success] of [["/invoices", 201], ["/signatures", 201], ["/balance/reload", 200]]) {
    const { parameters, requestBody, responses } = document.paths[path].post;
    const key = parameters.find(({ name }) => name === "Idempotency-Key");
    assert.deepEqual([key.in, key.required], ["header", false]);
    assert.match(key.description, /24 hours/);
    assert.ok(responses[success].headers["Idempotent-Replayed"]);
    assert.ok(responses[success].content["application/json"] && requestBody.required);
    assert.match(responses[401].description, /API key/);
    assert.match(responses[409].description, /idempotency_in_progress/);
    assert.match(responses[422].description, /idempotency_key_reused/);
  }
  assert.equal(document.paths["/invoices"].get.parameters, undefined);
});
