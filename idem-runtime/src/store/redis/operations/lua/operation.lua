-- The hash that has the operations of one key. Its fields are:
--
--   numbers        the numbers of the operations, in rising order
--   ticket         the highest ticket that has been used or cancelled
--   N              the head of operation N: all that `open` unpacks
--   N:body         its body
--   N:POSITION     one of its checkpoints

-- An operation, which has no `version` if it does not exist. An empty string stands for no
-- timeline and for no subject.
local function open(id)
  local hex = string.format(string.rep('%02x', 16), id:byte(1, 16))
  local op = {
    id = id,
    key = 'idempotency:ops:{' .. id:sub(21) .. '}' .. hex,
    number = struct.unpack('>I4', id, 17),
  }
  local head = call('HGET', op.key, decimal(op.number))
  if head then
    op.version, op.began_at, op.timeline, op.due, op.has_lease, op.list, op.tags, op.subject,
      op.began_with, op.holds_subject, op.length, op.fences = cmsgpack.unpack(head)
  end
  return op
end

local function write_head(op)
  call('HSET', op.key, decimal(op.number), cmsgpack.pack(
    op.version, op.began_at, op.timeline, op.due, op.has_lease, op.list, op.tags, op.subject,
    op.began_with, op.holds_subject, op.length, op.fences))
end

local function field(op, name)
  return op.number .. ':' .. name
end

local function numbers_under(key)
  local packed = call('HGET', key, 'numbers')
  return packed and cmsgpack.unpack(packed) or {}
end

local function is_leased(op)
  return op.has_lease and op.due > now
end

local function is_due(op, timeline)
  return op.timeline == timeline and op.due <= now
end

-- The list and the tags in which it can be found.
local function listings(op)
  return op.version and op.list .. ' ' .. op.tags or ''
end

-- What `Head` in reply.rs reads.
local function describe(op)
  return op.version and {
    op.id, op.version, op.began_at, math.max(now - op.began_at, 0), is_leased(op) and 1 or 0,
    op.timeline, op.due, listings(op), op.subject, op.began_with, op.holds_subject and 1 or 0,
  } or false
end

-- What `Row` in reply.rs reads. `given.parts` says how much is wanted beside the head.
local function row(op)
  if not op.version then return false end
  local body, bodies = '', {}
  if given.parts ~= 'head' then body = call('HGET', op.key, field(op, 'body')) end
  if given.parts == 'all' then
    for position = 0, op.length - 1 do
      bodies[position + 1] = call('HGET', op.key, field(op, position))
    end
  end
  return {describe(op), body, bodies}
end

