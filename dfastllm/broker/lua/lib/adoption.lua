-- Giving a state to a request that a bare XADD has added.
local keys, requests = require('keys'), require('requests')

-- Returns its state, or nil if the entry must be dropped.
local function adopt(worker, state)
  local priority, entry, fields = state.priority, state.entry, state.fields
  local function refuse(reason) require('failures').dead_letter(state, fields, reason, worker.dead_retention) end
  state.id = fields.id or priority .. '-' .. entry
  if not requests.is_name(state.id) then
    state.id = priority .. '-' .. entry
    return refuse('its id is not 1 to 128 letters, digits, "_", "." or "-"')
  end
  local known = requests.load(state.id)
  if known and known.entry == entry and known.priority == priority then return known end
  local digest = redis.sha1hex(priority .. (fields.payload or ''))
  if known and known.digest == digest then return nil end
  if known then return refuse('its id belongs to another request') end
  if call('EXISTS', keys.job(state.id)) == 1 then return refuse('its id belongs to a job') end

  local stored = {'digest', digest, 'priority', priority, 'entry', entry, 'retention', worker.retention}
  put(stored, 'deadline', tonumber(fields.deadline or '') and fields.deadline)
  local own_replies = keys.reply('')
  if fields.reply and string.sub(fields.reply, 1, #own_replies) == own_replies then
    put(stored, 'reply', fields.reply)
  end
  call('HSET', keys.state(state.id), unpack(stored))
  return requests.load(state.id)
end

return {adopt = adopt}
