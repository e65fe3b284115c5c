import assert from "node:assert/strict";
import { test } from "node:test";
import { outcome, paid, rows, screenshot, visit } from "./checkout-page.js";

// Counts the orders that the page sends.
function countPosts(page) {
  const sent = { count: 0 };
  page.on("request", (request) => (sent.count += request.method() === "POST"));
  return sent;
}

const onList = (page, handle) =>
  page.route("**/api/orders", (route) => (route.request().method() === "GET" ? handle(route) : route.continue()));

test("a double click sends one key twice and makes one order", async () => {
  const page = await visit();
  // Nothing gets through until the second click, however late that comes.
  let release;
  const clickedTwice = new Promise((resolve) => (release = resolve));
  let posts = 0;
  await page.route("**/api/orders", async (route) => {
    if (route.request().method() === "POST" && ++posts === 2) release();
    await clickedTwice;
    await route.continue();
  });
  await page.dblclick("#pay");
  const { keys, answers, orders } = await paid(page);
  assert.deepEqual(answers.filter((answer) => answer !== "409").sort(), ["201", "201 replayed"]);
  assert.deepEqual([keys.size, orders.length], [1, 1]);
});

test("a lost response makes two orders without protection, and one with it", async () => {
  const page = await visit();
  await page.getByLabel("Lose the first response").check();
  await page.getByLabel("Turn protection off").check();
  await page.getByLabel("Product").fill("teapot");
  await page.getByLabel("Quantity").fill("1");
  await page.click("#pay");
  await outcome(page, "This purchase was charged twice.");
  await screenshot(page, "charged-twice");

  await page.click("#new");
  await page.getByLabel("Turn protection off").uncheck();
  await page.getByLabel("Product").fill("kettle");
  await page.click("#pay");
  const { keys, answers, orders } = await paid(page, 3);
  assert.deepEqual(answers, ["lost", "201", "lost", "201 replayed"]);
  assert.deepEqual(orders.map(([, product]) => product), ["teapot", "teapot", "kettle"]);
  assert.deepEqual(orders.map((order) => order.at(-1)), ["charged twice", "charged twice", ""]);
  assert.equal(keys.size, 2);

  // This is how docs/images/checkout.png is made.
  await screenshot(page, "checkout");
});

test("a reload before the answer resumes with the same key", async () => {
  const page = await visit();
  let deliver;
  const delivered = new Promise((resolve) => (deliver = resolve));
  let posts = 0;
  await page.route("**/api/orders", async (route) => {
    if (route.request().method() !== "POST" || posts++ > 0) return route.continue();
    // The server gets the first order, and the page never gets its answer.
    await route.fetch();
    deliver(route.request().headers()["idempotency-key"]);
  });
  await page.click("#pay");
  const key = await delivered;
  await page.reload();

  const { keys, answers, orders } = await paid(page);
  assert.deepEqual([[...keys], answers, orders.length], [[key.slice(0, 8)], ["lost", "201 replayed"], 1]);
});

// The server gets the first order and then stops. The function that this gives starts it again.
async function loseTheAnswerAndStop(page) {
  let posts = 0;
  await page.route("**/api/**", async (route) => {
    if (route.request().method() === "POST" && posts++ === 0) await route.fetch();
    await route.abort("connectionreset");
  });
  await page.click("#pay");
  await page.getByText("No answer yet").waitFor();
  return () => page.unrouteAll({ behavior: "wait" });
}

test("when every try fails the key is kept, and Pay asks again with it", async () => {
  const page = await visit();
  const restart = await loseTheAnswerAndStop(page);
  await page.click("#new", { force: true });
  await outcome(page, /^No answer yet. It is safe/);

  await page.route("**/api/orders", (route) => (route.request().method() === "POST" ? route.continue() : route.abort()));
  await page.click("#pay");
  await outcome(page, "Paid.");
  await restart();
  const { keys, answers, orders } = await paid(page);
  assert.deepEqual(answers, ["lost", "lost", "lost", "201 replayed"]);
  assert.deepEqual([keys.size, orders.length], [1, 1]);
});

for (const protection of ["on", "off"]) {
  test(`with protection ${protection}, an order in the list settles a purchase that got no answer`, async () => {
    const page = await visit();
    await page.getByLabel("Turn protection off").setChecked(protection === "off");
    const restart = await loseTheAnswerAndStop(page);
    await restart();
    assert.deepEqual((await paid(page)).answers, ["lost", "lost", "lost"]);
    await page.click("#new");
    await page.click("#pay");
    const { keys, orders } = await paid(page, 2);
    assert.deepEqual([keys.size, orders.map((order) => order.at(-1))], [2, ["", ""]]);
  });
}

for (const [protection, message] of [["on", "Paid."], ["off", "This purchase was charged 3 times."]]) {
  test(`with protection ${protection}, the page catches up with orders that land after it gave up`, async () => {
    const page = await visit();
    await page.getByLabel("Turn protection off").setChecked(protection === "off");
    // As with a frozen server, the page gives up on each try before the server reads it.
    const unread = [];
    await page.route("**/orders", (route) => {
      if (route.request().method() !== "POST") return route.continue();
      unread.push(route.request());
      return route.abort();
    });
    const listed = page.waitForResponse(() => unread.length === 3);
    await page.click("#pay");
    await listed;
    await outcome(page, /^No answer yet/);
    for (const request of unread) {
      await page.request.fetch(request);
      await outcome(page, /^(?!No answer)/);
    }
    await outcome(page, message);
  });
}

test("a product's name is cut off at what the server takes", async () => {
  const page = await visit();
  await page.getByLabel("Product").fill("x".repeat(70_000));
  await page.click("#pay");
  await outcome(page, /^(?!Paying)./);
  assert.equal(await page.textContent("#outcome"), "Paid.");
  assert.deepEqual((await paid(page)).orders.map(([, product]) => product.length), [100]);
});

test("without protection, a purchase that has no answer can be left", async () => {
  const page = await visit();
  await page.getByLabel("Turn protection off").check();
  await loseTheAnswerAndStop(page);
  await page.click("#new");
  await outcome(page, "");
});

test("a second purchase of the same thing is a second order, and its name stays text", async () => {
  const page = await visit();
  await page.getByLabel("Product").fill("<b>tea</b> & cake");
  await page.click("#pay");
  await paid(page);
  await page.click("#new");
  await page.click("#pay");
  const { orders } = await paid(page, 2);
  assert.deepEqual(orders.map(([, product]) => product), Array(2).fill("<b>tea</b> & cake"));
});

test("Pay after the purchase is paid sends nothing, and points to New purchase", async () => {
  const page = await visit();
  const sent = countPosts(page);
  await page.click("#pay");
  await paid(page);
  await page.getByLabel("Lose the first response").check();
  await page.click("#pay");
  await outcome(page, "This purchase is already paid. Press New purchase to buy again.");
  await page.click("#new");
  await page.click("#pay");
  const { answers } = await paid(page, 2);
  assert.deepEqual([answers, sent.count], [["201", "lost", "201 replayed"], 3]);
});

test("a refusal is shown in the server's words", async () => {
  const page = await visit();
  await page.getByLabel("Product").fill(" ");
  await page.click("#pay");
  await outcome(page, "Refused: product_id is empty. Press New purchase to buy again.");
});

for (const [trouble, notice, answer] of [
  ["fails", "could not be loaded", (route) => route.fulfill({ status: 500, json: {} })],
  ["hangs", "could not be loaded", () => {}],
  ["is slow", "slow to load", (route, gate) => gate.then(() => route.continue()).catch(() => {})],
]) {
  test(`a list that ${trouble} gets a notice, and one click sends once`, async () => {
    const page = await visit();
    const sent = countPosts(page);
    let open;
    let isOpen = false;
    const gate = new Promise((resolve) => (open = resolve));
    await onList(page, (route) => (isOpen ? route.continue() : answer(route, gate)));
    await page.reload();
    await page.getByLabel("Turn protection off").check();
    await page.click("#pay");
    await outcome(page, "Paid.");
    await page.getByText(notice).waitFor();
    await screenshot(page, `list-${trouble}`);

    isOpen = true;
    open();
    const { orders } = await paid(page);
    assert.deepEqual([orders.length, sent.count, await page.textContent("#notice")], [1, 1, ""]);
  });
}

test("without the list, an unprotected retry is not passed off as one charge", async () => {
  const page = await visit();
  await onList(page, (route) => route.abort());
  await page.getByLabel("Lose the first response").check();
  await page.getByLabel("Turn protection off").check();
  await page.click("#pay");
  await outcome(page, /perhaps more than once/);
  await page.unrouteAll({ behavior: "wait" });
  await outcome(page, "This purchase was charged twice.");
});

test("a reload at once makes one order with protection, and two without", async () => {
  const page = await visit();
  const payAndReload = () =>
    Promise.all([
      page.waitForEvent("load"),
      page.evaluate(() => {
        // The order is sent as usual, but its answer cannot overtake a slow reload.
        const send = window.fetch;
        window.fetch = (...request) => new Promise(() => send(...request).catch(() => {}));
        document.getElementById("pay").click();
        location.reload();
      }),
    ]);
  await payAndReload();
  await paid(page);
  await page.click("#new");
  await page.getByLabel("Turn protection off").check();
  await payAndReload();
  await outcome(page, "This purchase was charged twice.");
  // The page can learn of the second charge from its answer, before the list has it.
  await page.locator("#orders tr").nth(2).waitFor();
  assert.equal((await rows(page, "orders")).length, 3);
});

test("on a phone the tries outlast a reload, with their status and replay in view", async () => {
  const page = await visit({ width: 390, height: 844 });
  await page.getByLabel("Product").fill("a-kettle-whose-name-is-far-too-long-for-any-phone");
  await page.getByLabel("Lose the first response").check();
  await page.click("#pay");
  const before = await paid(page);
  await page.reload();
  assert.deepEqual(await paid(page), before);
  await screenshot(page, "phone");

  for (const cell of await page.locator("#tries td:nth-child(-n + 2), #orders td:not(:empty)").all()) {
    const { x, width } = await cell.boundingBox();
    assert.ok(x >= 0 && x + width <= 390);
  }
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
});

test("at every width, the tables stay in their cards and no text leaves its cell", async () => {
  const page = await visit();
  await page.getByLabel("Product").fill("a-kettle-whose-name-is-far-too-long-for-any-phone");
  await page.getByLabel("Quantity").fill("999");
  await page.getByLabel("Lose the first response").check();
  await page.click("#pay");
  await paid(page);
  await page.click("#new");
  await page.getByLabel("Turn protection off").check();
  await page.click("#pay");
  await outcome(page, "This purchase was charged twice.");

  const misfits = [];
  for (const width of [320, 360, 480, 641, 700, 768, 820, 900, 980]) {
    await page.setViewportSize({ width, height: 600 });
    if ([320, 768].includes(width)) await screenshot(page, `width-${width}`);
    const found = await page.$$eval("th, td", (cells) => {
      const fits = (cell) => {
        const [card, text] = [cell.closest("section"), document.createRange()];
        text.selectNodeContents(cell);
        const right = (part) => part.getBoundingClientRect().right;
        const edge = right(card) - parseFloat(getComputedStyle(card).paddingRight);
        return right(text) <= right(cell) + 1 && right(cell) <= Math.min(edge + 1, innerWidth);
      };
      return cells.filter((cell) => !fits(cell)).map((cell) => cell.textContent);
    });
    if (found.length) misfits.push(`${width}: ${found}`);
  }
  assert.deepEqual(misfits, []);
});

test("with the keyboard alone, the focus stays where it is", async () => {
  const page = await visit();
  const focused = () => page.evaluate(() => document.activeElement.id);
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await press("Tab", "Enter");
  await paid(page);
  assert.equal(await focused(), "product");

  // What was paid for cannot be changed.
  await press("x", "Tab", "Tab", "Tab", "Space");
  assert.deepEqual([await page.inputValue("#product"), await page.isChecked("#unprotected")], ["prod_123", false]);
  await press("Tab", "Tab", "Enter");
  await outcome(page, "");
  assert.equal(await focused(), "new");
  await press("Shift+Tab", "Space");
  await paid(page, 2);
  assert.equal(await focused(), "pay");
});
