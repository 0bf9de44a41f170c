-- Takes the owner's lock, and returns the first of `ids` new ids. Updating the row, not just
-- locking it, makes a rival with an older snapshot fail with 40001 rather than decide on it.
create function weir_private.lock_owner(owner text, ids bigint default 1) returns bigint
language plpgsql as $$
declare
  v_version bigint;
begin
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = lock_owner.owner
  returning o.version into v_version;

  if not found then
    insert into weir_private.credit_owners as o (owner, version) values (lock_owner.owner, ids)
    on conflict on constraint credit_owners_pkey do update set version = o.version + ids
    returning o.version into v_version;
  end if;
  return v_version - ids + 1;
end
$$;

-- Tells open_account to look for this bucket's holds, grants and settings from now on.
create function weir_private.note_extras(owner text, bucket text) returns void
language plpgsql as $$
begin
  update weir_private.credit_owners o set extras_in = o.extras_in || bucket
  where o.owner = note_extras.owner and (bucket = any (o.extras_in)) is not true;
end
$$;
