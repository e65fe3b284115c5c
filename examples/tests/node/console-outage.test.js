import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { authorization, follow, link, pay, receipts, text, url, visit } from "./console-page.js";

// Loads the page again until it has these words, and gives it in a new tab. The old tab may be
// reloading itself, which would interrupt a navigation there.
async function shows(page, words) {
  const address = page.url();
  for (let tries = 0; tries < 240; tries++) {
    const response = await page.request.get(address);
    if ((await response.text()).includes(words)) {
      const tab = await page.context().newPage();
      tab.setDefaultTimeout(60_000);
      await Promise.all([tab.goto(address), page.close()]);
      return tab;
    }
    await sleep(1000);
  }
  assert.fail(`it does not show ${words}: ${await text(page)}`);
}

test("500 parked payments are resumed from one form", async () => {
  await receipts("fail");
  for (let order = 0; order < 500; order++) assert.equal((await pay(`outage-${order}`)).status, 201);
  let page = await shows(await visit("On call"), "500 operations are parked");
  assert.equal(await page.locator(".groups li").count(), 1);
  await receipts("work");

  await follow(page, link(page, "Resume all"));
  assert.match(await text(page), /Resume 500 operations[^]*500 of them may have had an effect/);
  await page.getByLabel("Include them").check();
  await page.getByLabel("Reason").fill("The provider is back.");
  await Promise.all([page.waitForURL(/jobs/), page.getByRole("button", { name: "Resume them" }).dblclick()]);
  page = await shows(page, " 0 to go");
  assert.match(await text(page), /500 resumed, 0 skipped/);

  await follow(page, link(page, "The overview"));
  await shows(page, "Nothing is unfinished");
  const all = await (await fetch(`${url}/books`, { headers: { authorization } })).json();
  assert.deepEqual([all.charges.length, all.receipts.length, all.refunds.length], [500, 500, 0]);
});
