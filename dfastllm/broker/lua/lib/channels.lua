-- A message is only a hint: listeners also poll, so an ACL that forbids channels costs time and
-- nothing else.

local PAGE = 1000

-- Publishes on each of some channels, and returns false if nobody listens on any. A Cluster sends a
-- plain channel's messages to all its nodes, so that one is used only if somebody listens on it,
-- which on a Cluster our own clients do not.
local function notify_all(channels)
  local was_heard, has_patterns = false, nil
  for first = 1, #channels, PAGE do
    local last = math.min(first + PAGE - 1, #channels)
    local plain = redis.pcall('PUBSUB', 'NUMSUB', unpack(channels, first, last))
    local sharded = last > first and redis.pcall('PUBSUB', 'SHARDNUMSUB', unpack(channels, first, last)) or {}
    for i = first, last do
      local at = 2 * (i - first + 1)
      if plain[at] == 0 and has_patterns == nil then has_patterns = redis.pcall('PUBSUB', 'NUMPAT') ~= 0 end
      if plain[at] ~= 0 or has_patterns then redis.pcall('PUBLISH', channels[i], '') end
      local by_shard = sharded[at] ~= 0 and redis.pcall('SPUBLISH', channels[i], '') ~= 0
      was_heard = was_heard or by_shard or plain[at] ~= 0
    end
  end
  return was_heard
end

local answers = {}

-- The same for one channel, and once in a call.
local function notify(channel)
  if answers[channel] == nil then answers[channel] = notify_all({channel}) end
  return answers[channel]
end

return {notify_all = notify_all, notify = notify}
