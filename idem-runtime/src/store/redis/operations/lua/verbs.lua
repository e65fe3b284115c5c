-- The changes to an operation. Each touches only its hash and its key's record, which is KEYS[2],
-- and checks all its conditions before it writes.

local verbs = {}

-- `WAIT` counts only its own connection's writes, so a resend writes again to be confirmed.
local function resent(op)
  write_head(op)
  return 'done'
end

local function add_checkpoints(op, bodies)
  for _, body in ipairs(bodies) do
    call('HSET', op.key, field(op, op.length), body)
    op.length = op.length + 1
    if body == '' then op.fences = op.fences + 1 end
  end
end

local function delete_checkpoints(op)
  for position = 0, op.length - 1 do call('HDEL', op.key, field(op, position)) end
  op.length, op.fences = 0, 0
end

local function set_state(op)
  op.version, op.list, op.tags = given.version, given.list or '', given.tags or op.tags
  op.timeline, op.due = given.timeline or '', given.delay and now + given.delay or 0
  op.has_lease, op.holds_subject = given.has_lease ~= nil, given.holds_subject ~= nil
  call('HSET', op.key, field(op, 'body'), given.body)
  add_checkpoints(op, checkpoints)
  write_head(op)
end

local function write_record()
  call('SET', KEYS[2], given.record, 'PX', given.lifetime)
end

-- A script that is refused a command stops there, and keeps what it has written. So no operation
-- begins unless the user may run all that its writes will need.
local function check_rights(key)
  local commands = {
    {'HSET', key, 0, 0}, {'HDEL', key, 0}, {'ZADD', key, 0, 0}, {'ZREM', key, 0},
    {'ZSCORE', key, 0}, {'PERSIST', key}, {'PEXPIREAT', key, 0},
  }
  for _, command in ipairs(commands) do
    if redis.acl_check_cmd and not redis.acl_check_cmd(unpack(command)) then
      error(redis.error_reply('NOPERM this user may not run ' .. command[1]))
    end
  end
end

function verbs.begin(op, ticket)
  if op.version == given.version then return resent(op) end
  local numbers, record, prefix = numbers_under(op.key), call('GET', KEYS[2]), given.replaces
  local is_expected = not record and not prefix
    or record and prefix and record:sub(1, #prefix) == prefix
  if not is_expected or (numbers[#numbers] or -1) >= op.number then return 'conflict' end
  if given.is_subject_taken then return 'taken' end
  check_rights(op.key)

  numbers[#numbers + 1] = op.number
  call('HSET', op.key, 'numbers', cmsgpack.pack(numbers))
  call('PERSIST', op.key)
  op.began_at, op.tags, op.length, op.fences = now - given.age, '', 0, 0
  op.subject, op.began_with = given.subject or '', given.subject and ticket or 0
  set_state(op)
  write_record()
  return 'done'
end

function verbs.append(op)
  if op.version ~= given.expects then return 'conflict' end
  if tonumber(given.position) == op.length then
    add_checkpoints(op, checkpoints)
    write_head(op)
    return 'done'
  end
  local is_resend = call('HGET', op.key, field(op, given.position)) == checkpoints[1]
  return is_resend and resent(op) or 'conflict'
end

-- Without a ticket the queue has had no hint, so the operation must not become due any sooner.
function verbs.renew(op, ticket)
  if op.version ~= given.expects or op.timeline:sub(1, 1) ~= 'q' then return 'conflict' end
  if not ticket and now + given.delay < op.due then return 'unannounced' end
  op.due, op.has_lease = now + given.delay, true
  write_head(op)
  return 'done'
end

local function may_save(op)
  return op.version == given.expects
    and not (given.expects_no_lease and is_leased(op))
    and (#checkpoints == 0 or tonumber(given.position) == op.length)
end

function verbs.save(op)
  if op.version == given.version then return resent(op) end
  if not may_save(op) then return 'conflict' end
  set_state(op)
  return 'done'
end

function verbs.finish(op)
  if op.version == given.version then return resent(op) end
  if not may_save(op) then return 'conflict' end
  set_state(op)
  local fences = {}
  for i = 1, op.fences do fences[i] = '' end
  delete_checkpoints(op)
  add_checkpoints(op, fences)
  write_head(op)
  write_record()
  return 'done'
end

function verbs.claim(op)
  if not is_due(op, given.timeline) then return 'conflict' end
  op.due, op.has_lease = now + given.delay, false
  write_head(op)
  return 'done'
end

function verbs.delete(op)
  if not is_due(op, 'deletions') then return 'conflict' end
  local others = {}
  for _, number in ipairs(numbers_under(op.key)) do
    if number ~= op.number then others[#others + 1] = number end
  end
  delete_checkpoints(op)
  call('HDEL', op.key, decimal(op.number), field(op, 'body'))
  if #others > 0 then
    call('HSET', op.key, 'numbers', cmsgpack.pack(others))
  else
    call('HDEL', op.key, 'numbers')
  end
  op.version = nil
  return 'done'
end

-- It changes nothing. Its caller wants the ticket's effects: a cancellation, or a repair.
function verbs.look()
  return 'done'
end

