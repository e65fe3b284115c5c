-- Arguments: the user, the body, a series of up to eight digits that keeps runs apart, and how many
-- keys to cycle through (0 for a new one each time).
local before, after, keys
local sent = 0

function init(arguments)
    local headers = {
        ["Content-Type"] = "application/json",
        ["X-User"] = arguments[1],
        ["Idempotency-Key"] = string.format("%08d-0000-4000-8000-@", arguments[3]),
    }
    before, after = wrk.format("POST", nil, headers, arguments[2]):match("(.*)@(.*)")
    keys = tonumber(arguments[4])
end

function request()
    sent = sent + 1
    return before .. string.format("%012d", keys > 0 and sent % keys or sent) .. after
end

function done(summary, latency)
    local errors = summary.errors
    print(string.format(
        '{"requests":%d,"micros":%d,"p99_micros":%d,"errors":%d}',
        summary.requests, summary.duration, latency:percentile(99),
        errors.connect + errors.read + errors.write + errors.status + errors.timeout
    ))
end
