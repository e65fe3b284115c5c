// Sends one operation, up to `tries` times. The caller makes `key` once, before this is called.
// `settled` is false if the outcome is still open: keep the key then, and call again later.
export async function send(url, key, init, { tries = 3, timeout = 10_000, onTry } = {}) {
  const headers = new Headers(init.headers);
  headers.set("Idempotency-Key", key);

  for (let attempt = 1; ; attempt++) {
    const signal = AbortSignal.any([AbortSignal.timeout(timeout), init.signal].filter(Boolean));
    const request = new Request(url, { method: "POST", ...init, headers, signal });
    let result;
    let again = true;
    try {
      const response = await fetch(request);
      // The body is read here because a connection can also break after the headers.
      const text = await response.text();
      const replayed = response.headers.get("Idempotent-Replayed") === "true";
      again = !replayed && mayPass(response, text);
      const settled = replayed || !(again || leavesOpen(response.status, text));
      result = { settled, replayed, status: response.status, headers: response.headers, text };
    } catch (error) {
      result = { settled: false, error };
    }
    onTry?.(result);

    const asked = retryAfter(result.headers?.get("Retry-After"));
    if (!again || attempt >= tries || asked > 60_000 || init.signal?.aborted) return result;
    const backoff = Math.min(500 * 2 ** (attempt - 1), 30_000) * (0.5 + Math.random() / 2);
    await new Promise((resolve) => setTimeout(resolve, asked + backoff));
  }
}

function mayPass({ status, headers }, text) {
  const stillRunning = /idempotency_in_progress|idempotency_key_in_use|request is outstanding/;
  if (status === 409) return headers.has("Retry-After") || stillRunning.test(text);
  return status >= 500 || [408, 425, 429].includes(status);
}

// These need the caller's attention, and do not say whether an earlier try took effect.
function leavesOpen(status, text) {
  if (status === 400) return text.includes("idempotency_body_unreadable");
  return [401, 403, 424].includes(status);
}

// Milliseconds, from a number of seconds or a date.
function retryAfter(value) {
  const wait = isNaN(value) ? Date.parse(value) - Date.now() : value * 1000;
  return wait > 0 ? wait : 0;
}
