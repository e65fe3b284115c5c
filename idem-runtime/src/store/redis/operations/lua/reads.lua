-- The steps that only read. One whose name ends in `at_once` needs a server that has every key, and
-- replies with nil if it meets a write that is under way.

function steps.load()
  return row(open(given.id))
end

function steps.load_latest()
  local numbers = numbers_under(KEYS[1])
  if #numbers == 0 then return false end
  return row(open(given.id:sub(1, 16) .. struct.pack('>I4', numbers[#numbers]) .. given.id:sub(21)))
end

-- Replies with the last operation that began with the subject, and with its reservation.
function steps.subject()
  local function entry(name)
    return call('HGET', subject_key(given.subject, name), given.subject)
  end
  return {entry('subjects'), entry('reservations')}
end

function steps.load_subject_at_once()
  local last, reservation = unpack(steps.subject())
  if reservation then return false end
  local op = last and open(last:sub(1, ID_BYTES))
  return {op and op.began_with == tonumber(last:sub(ID_BYTES + 1)) and row(op) or false}
end

-- Replies with the time, the first hints, and those that are unplaced.
function steps.hints()
  local found, unplaced = {}, {}
  for hint in hints() do
    if #found == tonumber(given.limit) or given.only_due and hint.score > now then break end
    found[#found + 1] = {hint.score, hint.id}
  end
  if given.after_id then
    for _, key in ipairs(KEYS) do
      for _, id in ipairs(call('ZRANGE', key, UNPLACED, UNPLACED, 'BYSCORE')) do
        unplaced[#unplaced + 1] = id
      end
    end
  end
  return {now, found, unplaced}
end

function steps.find_at_once()
  local _, found, unplaced = unpack(steps.hints())
  if #unplaced > 0 then return false end
  local rows = {}
  for i, hint in ipairs(found) do
    local op = open(hint[2])
    if not has_word(listings(op), given.listing) then return false end
    rows[i] = row(op)
  end
  return rows
end

function steps.count()
  local count = 0
  for _, key in ipairs(KEYS) do count = count + call('ZCOUNT', key, '-inf', '+inf') end
  return count
end

-- Replies with the operations that are to be deleted, those whose writes were never settled, and
-- the subjects whose reservations were never concluded.
function steps.chores()
  local function first(name, last)
    return call('ZRANGE', given.index .. name, '-inf', last, 'BYSCORE', 'LIMIT', 0, given.limit)
  end
  local cutoff, cursor, abandoned = now_micros - given.age * 1000, '0', {}
  repeat
    local page = call('HSCAN', given.index .. 'reservations', cursor)
    cursor = page[1]
    for i = 1, #page[2], 2 do
      local subject, reservation = page[2][i], page[2][i + 1]
      if tonumber(reservation:sub(ID_BYTES + 1)) <= cutoff then
        abandoned[#abandoned + 1] = {subject, reservation}
      end
    end
  until cursor == '0' or #abandoned >= tonumber(given.limit)
  return {first('deletions', now), first('pending', decimal(cutoff)), abandoned}
end

return steps[given.step]()
