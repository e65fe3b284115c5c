-- The steps that write. change.rs and subjects.rs say how they fit together. One whose name ends in
-- `at_once` needs a server that has every key, and does the work of several others.

-- How long a ticket can be used, in milliseconds. Its cancellation is kept for as long.
local TICKET_LIFE = 60000

local function highest_ticket(op)
  return tonumber(call('HGET', op.key, 'ticket') or 0)
end

-- Cancels each ticket up to this one, and says whether this one was still good.
local function use_ticket(op, ticket)
  local highest = highest_ticket(op)
  call('HSET', op.key, 'ticket', decimal(math.max(ticket, highest)))
  return ticket > highest and math.floor(ticket / 1000) + TICKET_LIFE > now
end

-- A hash without operations is kept only while it has a ticket to refuse.
local function expire_if_empty(op)
  if not op.version and #numbers_under(op.key) == 0 then
    call('PEXPIREAT', op.key, decimal(highest_ticket(op) / 1000 + TICKET_LIFE + 1))
  end
end

-- Makes a part of the index say exactly this of an operation. Its hash `places` names each sorted
-- set in which the operation may have a hint, and its subject. Returns the subjects that it has lost.
local function place(index, id, timeline, due, listed, began_at, subject)
  local places, lost = {}, {}
  if timeline ~= '' then
    call('ZADD', index .. timeline, due, id)
    places[1] = timeline
  end
  for listing in words(listed) do
    call('ZADD', index .. listing, began_at, id)
    places[#places + 1] = listing
  end
  if subject ~= '' then places[#places + 1] = subject end
  places = table.concat(places, ' ')

  local before = call('HGET', index .. 'places', id) or ''
  if places == before then return lost end
  for old in words(before) do
    if not has_word(places, old) then
      if old:sub(1, 1) == 's' then lost[#lost + 1] = old else call('ZREM', index .. old, id) end
    end
  end
  if places == '' then
    call('HDEL', index .. 'places', id)
  else
    call('HSET', index .. 'places', id, places)
  end
  return lost
end

-- Removes what a subject says of an operation, unless that came with a later ticket.
local function forget(subject, id, ticket)
  for _, name in ipairs({'reservations', 'subjects'}) do
    local entry = call('HGET', subject_key(subject, name), subject)
    if entry and entry:sub(1, ID_BYTES) == id and tonumber(entry:sub(ID_BYTES + 1)) <= ticket then
      call('HDEL', subject_key(subject, name), subject)
    end
  end
end

-- Adds the hints of a write that is about to be sent. Replies with its ticket, and with each place
-- in which the operation may now have a hint.
function steps.announce()
  local index, id = given.index, given.id
  local pending = tonumber(call('ZSCORE', index .. 'pending', id) or 0)
  local ticket = math.max(now_micros, pending + 1, given.above + 1)
  call('ZADD', index .. 'pending', decimal(ticket), id)

  local places = call('HGET', index .. 'places', id) or ''
  for new in words((given.timeline or '') .. ' ' .. given.listings) do
    if not has_word(places, new) then places = places .. ' ' .. new end
  end
  if given.subject and not has_word(places, given.subject) then
    places = places .. ' ' .. given.subject
  end
  if places ~= '' then call('HSET', index .. 'places', id, places) end

  if given.timeline then call('ZADD', index .. given.timeline, 'LT', now + given.delay, id) end
  for listing in words(given.listings) do call('ZADD', index .. listing, UNPLACED, id) end
  return {ticket, places}
end

-- Replies with the outcome, the operation's head, and a number that the next ticket must be above.
function steps.change()
  local op, ticket = open(given.id), tonumber(given.ticket)
  local outcome, above = 'unannounced', 0
  if not ticket or use_ticket(op, ticket) then
    outcome = verbs[given.verb](op, ticket)
  else
    above = math.max(highest_ticket(op), now_micros)
  end
  expire_if_empty(op)
  return {outcome, describe(op), above}
end

function steps.settle()
  local index, id = given.index, given.id
  if tonumber(call('ZSCORE', index .. 'pending', id) or 0) == tonumber(given.ticket) then
    place(index, id, given.timeline or '', given.due, given.listings or '', given.began_at,
      given.subject or '')
    call('ZREM', index .. 'pending', id)
  end
end

-- Reserves a subject, if it has no reservation and `given.last` is still the last to begin with it.
-- Replies with both, as they then are.
function steps.reserve()
  local subject = given.subject
  local last = call('HGET', subject_key(subject, 'subjects'), subject)
  local reservation = call('HGET', subject_key(subject, 'reservations'), subject)
  if not reservation and last == (given.last or false) then
    reservation = given.entry
    call('HSET', subject_key(subject, 'reservations'), subject, reservation)
  end
  return {last, reservation}
end

function steps.conclude()
  local subject = given.subject
  if call('HGET', subject_key(subject, 'reservations'), subject) == given.entry then
    if given.has_begun then call('HSET', subject_key(subject, 'subjects'), subject, given.entry) end
    call('HDEL', subject_key(subject, 'reservations'), subject)
  end
end

function steps.forget()
  forget(given.subject, given.id, tonumber(given.ticket))
end

-- Another instance may take the steps one by one on the same server, so its ticket is cancelled.
local function change_and_settle(index, op, verb)
  local pending = call('ZSCORE', index .. 'pending', op.id)
  if pending then use_ticket(op, tonumber(pending)) end
  local outcome = verbs[verb](op, now_micros)
  expire_if_empty(op)

  local kept = op.version and op or {timeline = '', subject = ''}
  local lost = place(index, op.id, kept.timeline, op.due, listings(op), op.began_at, kept.subject)
  for _, subject in ipairs(lost) do forget(subject, op.id, math.huge) end
  if pending then call('ZREM', index .. 'pending', op.id) end
  return outcome
end

-- Replies with the outcome, or with nil if another instance has reserved the subject.
function steps.change_at_once()
  local op, subject = open(given.id), given.subject
  if not subject then return change_and_settle(given.index, op, given.verb) end

  if call('HGET', subject_key(subject, 'reservations'), subject) then return false end
  local last = call('HGET', subject_key(subject, 'subjects'), subject)
  local holder = last and open(last:sub(1, ID_BYTES))
  given.is_subject_taken = holder and holder.holds_subject
    and holder.began_with == tonumber(last:sub(ID_BYTES + 1))
  local is_new = not op.version
  local outcome = change_and_settle(given.index, op, given.verb)
  if is_new and op.version then
    call('HSET', subject_key(subject, 'subjects'), subject, op.id .. decimal(op.began_with))
  end
  return outcome
end

function steps.claim_at_once()
  -- The hints are all read first, since each change moves one.
  local found, taken = {}, {}
  for hint in hints() do
    if #taken == tonumber(given.limit) or hint.score > now then break end
    hint.op = open(hint.id)
    found[#found + 1] = hint
    if is_due(hint.op, given.timeline) then taken[#taken + 1] = hint.id end
  end
  for _, hint in ipairs(found) do
    change_and_settle(hint.key:sub(1, -#given.timeline - 1), hint.op, 'claim')
  end
  return taken
end

return steps[given.step]()
