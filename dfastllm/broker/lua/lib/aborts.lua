-- What a worker is told of aborts.
local keys = require('keys')

local answers = {}

-- Is a request, or its job, aborted? Many rows share the answer. A windowed job whose producer has
-- fallen silent is aborted here, since nobody would read its results.
local function is_set(job, id)
  local name = job or id
  if answers[name] == nil then
    if job and tonumber(call('HGET', keys.job(job), 'abandon_at') or now) < now then
      call('SET', keys.abort(job), 'abandoned', 'NX')
    end
    answers[name] = call('EXISTS', keys.abort(name)) == 1
  end
  return answers[name]
end

return {is_set = is_set}
