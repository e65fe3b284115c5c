// The page keeps nothing but the order's number, which is in its address. The server says where
// the order stands, so a reload, a second tab and a lost response all show the same.

const $ = (id) => document.getElementById(id);
const order = Number(new URLSearchParams(location.search).get("order"));
const NO_ANSWER = "The shop did not answer.";

const STATES = {
  unpaid: "This order is not paid.",
  running: "Your payment is under way.",
  paid: "Paid. The seat is yours.",
  undoing: "We are cancelling the payment. Any money that was taken comes back.",
  with_staff: "Our staff are looking into your payment.",
};
const ANSWERS = {
  authenticate: "Your bank wants you to approve this payment.",
  processing: "Your seat is held while the debit clears, which can take days.",
  declined: "The payment did not go through. Try another way.",
  no_seat: "The concert is sold out.",
};

// Each click on Pay has a new key. The order is the sale's subject, so that cannot pay it twice.
async function send(method, path, body, key = crypto.randomUUID()) {
  const response = await fetch(path, {
    method,
    headers: {
      authorization: "Bearer alice",
      "content-type": "application/json",
      "idempotency-key": key,
    },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(30_000),
  });
  return { status: response.status, body: await response.json().catch(() => ({})) };
}

let latest = 0;
let timer;
let orderKey;

// Shows where the order stands, and keeps that up to date.
async function follow(method = "GET", verb = "") {
  clearTimeout(timer);
  const turn = ++latest;
  const { status, body } = await send(method, `/orders/${order}${verb}`).catch(() => ({}));
  if (turn !== latest) return;
  if (status === 200) show(body);
  else say("status", status === 404 ? "You have no such order." : NO_ANSWER);
  if (status !== 404 && body?.state !== "paid") timer = setTimeout(() => follow(), 1000);
}

// A screen reader would read the same text again.
function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function show({ state, answer }) {
  const told = ["waiting", "unpaid"].includes(state) && ANSWERS[answer?.is];
  say("status", told || STATES[state] || STATES.running);
  const bankPage = state === "waiting" && answer?.bank_page;
  if (bankPage) $("bank").href = bankPage;
  $("bank").hidden = !bankPage;
  $("cancel").hidden = state !== "waiting" || answer?.is !== "authenticate";
  $("pay").hidden = state !== "unpaid";
  $("order").hidden = state !== "paid";
}

$("order").onclick = async () => {
  const { status, body } = await send("POST", "/orders", undefined, orderKey).catch(() => ({}));
  if (status === 200) location.assign(`/?order=${body.id}`);
  else say("problem", NO_ANSWER);
};

$("pay").onsubmit = async (event) => {
  event.preventDefault();
  say("problem", "");
  const method = new FormData($("pay")).get("method");
  const { status, body } = await send("POST", `/orders/${order}/pay`, { method }).catch(() => ({}));
  if (body?.bank_page) return location.assign(body.bank_page);
  if (status === undefined) say("problem", NO_ANSWER);
  follow();
};

$("cancel").onclick = () => follow("POST", "/cancel");

$("webhooks").onchange = () => fetch("/provider/webhooks", { method: "POST", body: $("webhooks").value });

// This also fires on the way back from the bank, even if the browser has kept the page.
addEventListener("pageshow", async () => {
  orderKey = crypto.randomUUID();
  if (order) {
    say("title", `Order ${order}: one seat, €42.00`);
    follow().then(() => follow("POST", "/check"));
  } else {
    $("order").hidden = false;
  }
  $("webhooks").value = await (await fetch("/provider/webhooks")).text();
});
