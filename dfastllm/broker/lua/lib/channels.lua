-- A message is only a hint: listeners also poll, so an ACL that forbids channels costs time and
-- nothing else.

local was_heard = {}

-- Publishes once in a call, and returns false if nobody listens. A Cluster sends a plain channel's
-- messages to all its nodes, so that one is used only if somebody listens on it, which on a Cluster
-- our own clients do not.
local function notify(channel)
  if was_heard[channel] == nil then
    local is_plain = redis.pcall('PUBSUB', 'NUMSUB', channel)[2] ~= 0
    if is_plain or redis.pcall('PUBSUB', 'NUMPAT') ~= 0 then redis.pcall('PUBLISH', channel, '') end
    was_heard[channel] = redis.pcall('SPUBLISH', channel, '') ~= 0 or is_plain
  end
  return was_heard[channel]
end

return {notify = notify}
