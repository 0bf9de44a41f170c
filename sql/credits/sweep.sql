-- The grants that have lost credit by `at` that no entry records yet.
create function weir_private.expired_grants(at timestamptz) returns setof weir_private.credit_grants
language sql stable as $$
  select * from weir_private.credit_grants g
  where g.live and not g.renews and g.expires_at <= at
    and g.remaining > (
      select coalesce(sum(p.amount), 0) from weir_private.credit_pins p
      where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at)
$$;

-- Records the expiries of one owner, and says whether it found one. One owner at a time, so that
-- the sweep never holds two locks. Owners who are busy are left to their own next write.
create function weir_private.sweep_credits(at timestamptz) returns boolean
language plpgsql as $$
declare
  v_owner text collate "C";
begin
  select o.owner into v_owner
  from weir_private.expired_grants(at) g
  join weir_private.credit_owners o on o.owner = g.owner
  order by g.expires_at
  limit 1
  for no key update of o skip locked;

  if not found then
    return false;
  end if;
  perform weir_private.lock_owner(v_owner, ids => 0);
  perform weir_private.catch_up(v_owner, at);
  delete from weir_private.credit_pins p where p.owner = v_owner and p.held_until <= at;
  return true;
end
$$;
