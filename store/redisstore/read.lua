-- Returns nil if KEYS[1] is absent, or else its lifetime in milliseconds, its
-- length and its value. ARGV[1] says how much of an answer is wanted: "none",
-- "small" (unless it is kept in a hash) or "all". One left out reads as "D".
local key, want = KEYS[1], ARGV[1]
local kind = redis.call('TYPE', key).ok
if kind == 'none' then
  return false
end

local ttl = redis.call('PTTL', key)
if kind == 'hash' then
  local value = want == 'all' and redis.call('HGET', key, 'v') or 'D'
  return {ttl, redis.call('HSTRLEN', key, 'v'), value}
elseif kind ~= 'string' then
  return {ttl, 0, ''}
elseif want == 'none' and redis.call('GETRANGE', key, '0', '0') == 'D' then
  return {ttl, redis.call('STRLEN', key), 'D'}
end
local value = redis.call('GET', key)
-- Unlike Redis, miniredis lets a key expire in the middle of a script.
return value and {ttl, #value, value}
