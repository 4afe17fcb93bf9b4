-- Returns 1 if KEYS[1] starts with ARGV[1] or is a hash, which is always an
-- answer. It then rewrites the key's lifetime as it is, so that a WAIT on this
-- connection covers the key.
local key = KEYS[1]
if redis.call('TYPE', key).ok ~= 'hash' and redis.call('GETRANGE', key, '0', '24') ~= ARGV[1] then
  return 0
end
local ttl = redis.call('PTTL', key)
if ttl == -1 then
  -- Somebody has removed the expiry, and PEXPIRE -1 would delete the key.
  return 1
end
return redis.call('PEXPIRE', key, ttl)
