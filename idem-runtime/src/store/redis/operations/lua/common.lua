-- What every script starts with: the server's clock, and the arguments by name.

local call = redis.call

local time = call('TIME')
local now_micros = time[1] * 1000000 + time[2]
local now = math.floor(now_micros / 1000)

-- The arguments are pairs of a name and a value. Only `checkpoint` may be repeated.
local given, checkpoints = {}, {}
for i = 1, #ARGV, 2 do
  if ARGV[i] == 'checkpoint' then
    checkpoints[#checkpoints + 1] = ARGV[i + 1]
  else
    given[ARGV[i]] = ARGV[i + 1]
  end
end

-- The last file of a script calls the one of these that `given.step` names.
local steps = {}

-- Lua's own conversion keeps only 14 digits.
local function decimal(number)
  return string.format('%.0f', number)
end

local function words(text)
  return text:gmatch('%S+')
end

local function has_word(text, word)
  return (' ' .. text .. ' '):find(' ' .. word .. ' ', 1, true) ~= nil
end

-- An operation's id has 16 bytes of its key, 4 of its number, and the 4 of its slot's hash tag.
local ID_BYTES = 24

