import { send } from "/retry.js";
import { $, canMoveOn, show } from "/view.js";

// What a reload must not lose.
const saved = JSON.parse(sessionStorage.checkout ?? "null") ?? {
  visitor: `visitor-${crypto.randomUUID()}`,
  purchase: null,
  tries: [],
  unanswered: 0,
};
// `orders` is null until the list has loaded, and `fresh` says whether it has since the last try.
const live = { sending: 0, orders: null, fresh: false, notice: "", hint: null };
const authorization = { Authorization: `Bearer ${saved.visitor}` };

function update() {
  // The list also settles a purchase whose every answer was lost.
  const { purchase } = saved;
  if (purchase && live.sending === 0 && live.orders?.some((order) => order.purchase === purchase.key)) {
    purchase.outcome ??= { paid: true };
  }
  sessionStorage.checkout = JSON.stringify(saved);
  show({ ...saved, ...live });
}

// The key belongs to the purchase, not to the click. It is saved with the order before the first
// try, and only "New purchase" drops it, so a second click or a reload sends the same request.
function begin() {
  saved.purchase = {
    key: crypto.randomUUID(),
    order: { product_id: $("product").value, quantity: $("quantity").valueAsNumber },
    protect: !$("unprotected").checked,
    outcome: null,
  };
}

async function pay(purchase) {
  const url = purchase.protect ? "/api/orders" : "/api/unprotected/orders";
  const headers = { ...authorization, "Content-Type": "application/json" };
  const init = { headers, body: JSON.stringify(purchase.order) };

  live.sending++;
  update();
  const result = await send(url, purchase.key, init, { onTry: (result) => logTry(purchase, result) });
  if (result.settled) purchase.outcome ??= { paid: result.status === 201, reason: reason(result.text) };
  live.sending--;
  live.fresh = false;
  update();
  await loadOrders();
}

function logTry({ key, order, protect }, { status, replayed, text }) {
  const made = status === 201 ? JSON.parse(text).id : null;
  const said = status && !made ? reason(text) : null;
  saved.tries.push({ key, product: order.product_id, protect, status, replayed, made, said });
  saved.unanswered--;
  live.fresh = false;
  update();
}

// Idem's refusals are JSON with a `detail`, and the shop's own are plain text.
function reason(text) {
  try {
    return JSON.parse(text).detail ?? text;
  } catch {
    return text;
  }
}

// A try that got no answer may still reach the server. With protection, it can make only the first order.
function mayGetAnotherOrder() {
  const { purchase, tries } = saved;
  if (!purchase) return false;
  return !purchase.outcome || (!purchase.protect && tries.some(({ key, status }) => key === purchase.key && !status));
}

// Paying never waits for this. Only the latest call counts, and it goes on until the list is complete.
let loads = 0;
async function loadOrders() {
  const load = ++loads;
  const report = (changes) => {
    if (load === loads) Object.assign(live, changes);
    update();
  };
  const again = () => setTimeout(() => load === loads && loadOrders(), 2000);
  const slow = setTimeout(report, 1000, { notice: "The list of orders is slow to load." });
  try {
    const response = await fetch("/api/orders", { headers: authorization, signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    report({ orders: await response.json(), fresh: true, notice: "" });
    if (mayGetAnotherOrder()) again();
  } catch {
    report({ notice: "The list of orders could not be loaded, so it may be incomplete. Trying again…" });
    again();
  }
  clearTimeout(slow);
}

// The demo's bad network: it asks the server to break the connection on a purchase's first try.
const realFetch = window.fetch;
let loseNext = false;
window.fetch = (request, init) => {
  if (request.method !== "POST") return realFetch(request, init);
  if (loseNext) request.headers.set("Demo-Lose-Response", "true");
  loseNext = false;
  saved.unanswered++;
  update();
  // With `keepalive`, even the quickest reload comes too late to hold the order back.
  return realFetch(request, { keepalive: true });
};

$("checkout").addEventListener("submit", (event) => {
  event.preventDefault();
  live.hint = saved.purchase?.outcome ? "pay" : null;
  if (live.hint) return update();
  loseNext = $("lose").checked;
  if (!saved.purchase) begin();
  pay(saved.purchase);
});

$("new").addEventListener("click", () => {
  if (canMoveOn({ ...saved, ...live })) saved.purchase = live.hint = null;
  update();
});

$("unprotected").addEventListener("click", (event) => {
  if (saved.purchase) event.preventDefault();
});

// The answers that the last page was waiting for are lost with it.
while (saved.unanswered > 0) logTry(saved.purchase, {});
if (saved.purchase && !saved.purchase.outcome) pay(saved.purchase);
loadOrders();
