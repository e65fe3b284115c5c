-- Reads the sorted sets of the index. A hint is an operation's id with a time as its score: when it
-- is due in a timeline, and when it began in a list or a tag.

-- The score of a hint that was announced to a list or a tag, and has not been settled.
local UNPLACED = 0

-- A subject's name has the hash tag of the part of the index that keeps it.
local function subject_key(subject, name)
  return 'idempotency:index:{' .. subject:sub(2, 5) .. '}:' .. name
end

-- The order of a sorted set. Lua's `<` on strings would follow the server's locale.
local function precedes(one, other)
  if one.score ~= other.score then return one.score < other.score end
  for i = 1, ID_BYTES do
    local mine, theirs = one.id:byte(i), other.id:byte(i)
    if mine ~= theirs then return mine < theirs end
  end
  return false
end

local function hint_at(key, rank)
  local found = call('ZRANGE', key, rank, rank, 'WITHSCORES')
  return found[1] and {key = key, rank = rank, id = found[1], score = tonumber(found[2])}
end

local function first_hint(key)
  if not given.after_id then return hint_at(key, 0) end
  local after = {id = given.after_id, score = tonumber(given.after_score)}
  local hint = hint_at(key, call('ZCOUNT', key, '-inf', '(' .. given.after_score))
  while hint and not precedes(after, hint) do hint = hint_at(key, hint.rank + 1) end
  return hint
end

-- Iterates over the hints of all KEYS in order, from past `given.after_score` and `given.after_id`.
local function hints()
  local heads = {}
  for i, key in ipairs(KEYS) do heads[i] = first_hint(key) end
  return function()
    local least
    for i = 1, #KEYS do
      if heads[i] and (not least or precedes(heads[i], heads[least])) then least = i end
    end
    local hint = least and heads[least]
    if hint then heads[least] = hint_at(hint.key, hint.rank + 1) end
    return hint
  end
end

