// Draws the page from its state.

export const $ = (id) => document.getElementById(id);

// A protected purchase is kept until it has an outcome, since only its key can find that out safely.
export const canMoveOn = ({ purchase, sending }) =>
  Boolean(purchase && sending === 0 && (purchase.outcome || !purchase.protect));

export function show(state) {
  const { purchase, tries, sending, orders, notice } = state;
  if (purchase) {
    $("product").value = purchase.order.product_id;
    $("quantity").value = purchase.order.quantity;
    $("unprotected").checked = !purchase.protect;
  }
  // A control that is `disabled` would lose the keyboard's focus.
  $("product").readOnly = $("quantity").readOnly = Boolean(purchase);
  $("unprotected").setAttribute("aria-disabled", Boolean(purchase));
  $("new").setAttribute("aria-disabled", !canMoveOn(state));

  const [tone, text] = purchase ? outcome(state) : ["", ""];
  $("outcome").className = tone;
  say("outcome", text);
  say("notice", notice);

  fill("orders", orders ?? [], (order) => {
    const charges = orders.filter((other) => other.purchase === order.purchase).length;
    const note = order.purchase && charges > 1 ? `charged ${times(charges)}` : "";
    return [note && "twice", shortId(order.id), order.product_id, order.quantity, note];
  });
  fill("tries", tries, ({ key, product, protect, status, replayed, made, said }) => [
    replayed ? "replayed" : !status ? "lost" : made ? "" : "waiting",
    status ?? "lost",
    replayed ? "replayed" : "",
    product,
    protect ? "on" : "off",
    key.slice(0, 8),
    made ? shortId(made) : (said ?? ""),
  ]);
}

// A class for the purchase's message, and its words.
function outcome({ purchase, tries, sending, orders, fresh, hint }) {
  const own = tries.filter(({ key }) => key === purchase.key);
  const last = own.at(-1);
  if (!purchase.outcome) {
    const said = last?.said ? `The server says: ${last.said.replace(/\.?$/, ".")}` : "";
    if (sending > 0) return [said && "waiting", `Paying… ${said}`.trim()];
    const advice = purchase.protect
      ? "It is safe to wait and press Pay again: you are charged only once."
      : "Protection is off, so pressing Pay again may charge you again. Press New purchase to leave it.";
    return ["waiting", `${said || "No answer yet."} ${advice}`];
  }
  if (sending > 0) return ["", "Paying…"];
  const next = "Press New purchase to buy again.";
  if (!purchase.outcome.paid) return ["lost", `Refused: ${purchase.outcome.reason.replace(/\.?$/, ".")} ${next}`];

  const listed = (orders ?? []).filter((order) => order.purchase === purchase.key);
  const charges = new Set([...listed.map(({ id }) => id), ...own.flatMap(({ made }) => made ?? [])]).size;
  const already = hint ? ` This purchase is already paid. ${next}` : "";
  if (charges > 1) return ["twice", `This purchase was charged ${times(charges)}.${hint ? ` ${next}` : ""}`];
  // Only the list can tell what became of a try whose answer was lost.
  if (!purchase.protect && !fresh && own.some(({ status }) => !status)) {
    return ["waiting", `Paid, and perhaps more than once, since an answer was lost.${already}`];
  }
  return ["replayed", already.trim() || "Paid."];
}

// A screen reader would repeat a message that is set again.
function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function fill(table, items, describe) {
  $(table).replaceChildren();
  for (const [tone, ...cells] of items.map(describe)) {
    const row = $(table).insertRow();
    row.className = tone;
    for (const cell of cells) row.insertCell().textContent = cell;
  }
}

const times = (count) => (count === 2 ? "twice" : `${count} times`);
const shortId = (id) => id.slice(0, 12);
