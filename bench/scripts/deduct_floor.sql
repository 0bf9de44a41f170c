\set owner random(1, :owners)
with locked as (
  update floor_owners set version = version + 1 where owner = :prefix::text || :owner returning *
)
insert into floor_entries (owner, entry_id, bucket, amount, kind, created_at)
select owner, version, 'default', -1, 'deduct', clock_timestamp() from locked;
