import { send } from "/retry.js";

const $ = (id) => document.getElementById(id);

sessionStorage.visitor ??= `visitor-${crypto.randomUUID()}`;
const authorization = { Authorization: `Bearer ${sessionStorage.visitor}` };

// The key belongs to the purchase, not to the click. It is stored with the order before the first
// try, and only "New purchase" drops it, so a second click or a reload sends the same request.
const stored = () => JSON.parse(sessionStorage.purchase ?? "null");
const store = (purchase) => (sessionStorage.purchase = JSON.stringify(purchase));
let sending = 0;

function begin() {
  const purchase = {
    key: crypto.randomUUID(),
    order: { product_id: $("product").value, quantity: $("quantity").valueAsNumber },
    protect: !$("unprotected").checked,
    outcome: null,
  };
  store(purchase);
  return purchase;
}

async function pay(purchase) {
  const url = purchase.protect ? "/api/orders" : "/api/unprotected/orders";
  const headers = { ...authorization, "Content-Type": "application/json" };
  const init = { headers, body: JSON.stringify(purchase.order) };
  const onTry = (result) => logTry(purchase, result);

  sending++;
  showPurchase();
  const result = await send(url, purchase.key, init, { onTry });
  if (result.settled) {
    store({ ...purchase, outcome: result.status === 201 ? "Paid." : `Refused: ${result.text}` });
  }
  await showOrders();
  sending--;
  showPurchase();
}

function showPurchase() {
  const purchase = stored();
  if (purchase) {
    $("product").value = purchase.order.product_id;
    $("quantity").value = purchase.order.quantity;
    $("unprotected").checked = !purchase.protect;
  }
  for (const id of ["product", "quantity", "unprotected"]) $(id).disabled = Boolean(purchase);
  $("new").disabled = sending > 0 || !purchase?.outcome;
  const idle = purchase ? (purchase.outcome ?? "No answer yet. Press Pay to ask again.") : "";
  $("outcome").textContent = sending > 0 ? "Paying…" : idle;
}

async function showOrders() {
  const orders = await fetch("/api/orders", { headers: authorization })
    .then((response) => response.json())
    .catch(() => null);
  if (!orders) return;
  $("orders").replaceChildren();
  for (const order of orders) addRow("orders", shortId(order), order.product_id, order.quantity);
}

function logTry({ key, order, protect }, { status, replayed, text }) {
  const made = status === 201 ? shortId(JSON.parse(text)) : "";
  const cells = [order.product_id, protect ? "on" : "off", key, status ?? "lost"];
  const row = addRow("tries", ...cells, replayed ? "replayed" : "", made);
  row.className = replayed ? "replayed" : status ? "" : "lost";
}

function addRow(table, ...cells) {
  const row = $(table).insertRow();
  for (const cell of cells) row.insertCell().textContent = cell;
  return row;
}

const shortId = (order) => order.id.slice(0, 12);

// The demo's bad network: it asks the server to break the connection on a purchase's first try.
const realFetch = window.fetch;
let loseNext = false;
window.fetch = (request, init) => {
  if (loseNext && request.method === "POST") {
    request.headers.set("Demo-Lose-Response", "true");
    loseNext = false;
  }
  return realFetch(request, init);
};

$("checkout").addEventListener("submit", (event) => {
  event.preventDefault();
  loseNext = $("lose").checked && !stored();
  pay(stored() ?? begin());
});

$("new").addEventListener("click", () => {
  store(null);
  showPurchase();
});

showPurchase();
await showOrders();
if (stored() && !stored().outcome) pay(stored());
