-- Makes wrk send, in turn, the raw requests in a file. Arguments: the file, and how many it holds.
-- They are all of one length.

function init(args)
  local data, count = io.open(args[1], "rb"):read("*a"), tonumber(args[2])
  local size, requests, turn = #data / count, {}, 0
  for n = 1, count do
    requests[n] = data:sub((n - 1) * size + 1, n * size)
  end
  wrk.format = function() return requests[1] end
  if count > 1 then -- with no `request`, wrk does not copy a large body for each one
    request = function()
      turn = turn % count + 1
      return requests[turn]
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, failed, summary.bytes, summary.duration, latency:percentile(50))
end
