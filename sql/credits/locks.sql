-- Takes the owner's lock, and returns the first of `ids` new ids. Updating the row, not just
-- locking it, makes a rival with an older snapshot fail with 40001 rather than decide on it.
create function weir_private.lock_owner(owner text, ids bigint default 1) returns bigint
language plpgsql as $$
declare
  v_version bigint;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = lock_owner.owner
  returning o.version into v_version;

  if not found then
    insert into weir_private.credit_owners as o (owner, version, due_at)
    values (lock_owner.owner, ids, 'infinity')
    on conflict on constraint credit_owners_pkey do update set version = o.version + ids
    returning o.version into v_version;
  end if;
  return v_version - ids + 1;
end
$$;

-- Takes the owner's lock unless that means waiting. Returns whether it did, or null if the owner
-- has no row. A write must follow it with lock_owner or open_account.
create function weir_private.lock_owner_if_free(owner text) returns boolean
language plpgsql as $$
#variable_conflict use_variable
begin
  perform from weir_private.credit_owners o where o.owner = owner for no key update skip locked;
  return found or (select false from weir_private.credit_owners o where o.owner = owner);
end
$$;

-- Tells later calls to look for this bucket's grants, and to catch up from `due_at` on.
create function weir_private.note_grant(owner text, bucket text, due_at timestamptz)
returns void language plpgsql as $$
begin
  update weir_private.credit_owners o
  set extras_in = array_remove(o.extras_in, bucket) || bucket,
      due_at = least(o.due_at, note_grant.due_at)
  where o.owner = note_grant.owner
    and (note_grant.due_at < o.due_at or (bucket = any (o.extras_in)) is not true);
end
$$;

-- Tells later calls whether this bucket has holds, settings, budgets, overage and the like.
create function weir_private.note_rule(owner text, bucket text, rule text, applies boolean)
returns void language plpgsql as $$
declare
  v_added jsonb := case when applies then jsonb_build_array(rule) else '[]' end;
begin
  update weir_private.credit_owners o
  set rules = jsonb_set(
    coalesce(o.rules, '{}'), array[bucket], (coalesce(o.rules -> bucket, '[]') - rule) || v_added)
  where o.owner = note_rule.owner and weir_private.has_rule(o.rules -> bucket, rule) <> applies;
end
$$;

create function weir_private.has_rule(rules jsonb, rule text) returns boolean
language sql immutable
return (rules ? rule) is true;
