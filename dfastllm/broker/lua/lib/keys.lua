-- A queue's keys, under its prefix:
--
--   requests:P       stream  waiting and running entries of priority P; deleted as they finish
--   leases:P         zset    claimed request -> when its lease ends; 0 once it is handed back
--   lane:P:NAME      list    a sub-queue: the ids of entries that wait together; see subqueues.lua
--   turns:P          zset    sub-queue -> its place in the round-robin order
--   queue            hash    layout (a version), indexed:P (the last entry put in a sub-queue),
--                            waiting:P (a count), served:P (a time), worker (the last one's description,
--                            which outlives it), and regrouping (when the recovery grace period ends)
--   request:ID       hash    a request's state; a row's ID is JOB:ROW, and starts at its first claim
--   progress:ID      string  the log of its committed tokens; only ever appended to
--   reply:ID         stream  its chunks, then one terminal event
--   abort:ID         string  aborts a request, or all the rows of job ID; so no id names both
--   jobs             zset    job -> when it expires; +inf while it has pending rows
--   job:JOB          hash    what its rows share, their counts by state, and each row's duplicates
--   job:JOB:rows     hash    row -> "state digest priority entry"; the entry is its result, once final
--   job:JOB:results  stream  its rows' terminal events
--   runs             zset    a windowed job -> when its producer counts as gone
--   unsent           list    an item for each 1,000 rows that those jobs have yet to send, for KEDA
--   workers          zset    worker -> when it counts as gone
--   worker:ID        hash    its model's fingerprint, its kind, its load and its last claim
--   kinds            zset    what some workers can take -> when the last of them counts as gone
--   ready:KIND       zset    workers that want to be woken; see fleet.lua
--   isolating        string  the one worker that is draining, to run a last attempt in isolation
--   load             string  the queue's load a moment ago, which workers share for their metrics
--   unreplicated     string  counts the recent submits that no replica confirmed
--   dead             stream  entries that were given up
--
-- docs/wire-format.md lists the keys that gateways keep under their first queue.

return {
  queue = prefix .. 'queue',
  workers = prefix .. 'workers',
  requests = function(priority) return prefix .. 'requests:' .. priority end,
  leases = function(priority) return prefix .. 'leases:' .. priority end,
  subqueue = function(priority, name) return prefix .. 'lane:' .. priority .. ':' .. name end,
  round_robin = function(priority) return prefix .. 'turns:' .. priority end,
  state = function(id) return prefix .. 'request:' .. id end,
  progress = function(id) return prefix .. 'progress:' .. id end,
  reply = function(id) return prefix .. 'reply:' .. id end,
  abort = function(id) return prefix .. 'abort:' .. id end,
  worker = function(id) return prefix .. 'worker:' .. id end,
  ready = function(kind) return prefix .. 'ready:' .. kind end,
  job = function(job) return prefix .. 'job:' .. job end,
  rows = function(job) return prefix .. 'job:' .. job .. ':rows' end,
  results = function(job) return prefix .. 'job:' .. job .. ':results' end,
  jobs = prefix .. 'jobs',
  runs = prefix .. 'runs',
  unsent = prefix .. 'unsent',
  kinds = prefix .. 'kinds',
  isolating = prefix .. 'isolating',
  load = prefix .. 'load',
  unreplicated = prefix .. 'unreplicated',
  dead = prefix .. 'dead',
}
