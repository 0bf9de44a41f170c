-- The sweep records what no write of the owner's has: expiries, scheduled additions, what a watch
-- waits for, reports of usage, and plans that were defined again.

-- An owner, other than those `passed`, who has any of the first four due by `at`; else null.
create function weir_private.next_owner_due(at timestamptz, passed text[] default '{}')
returns text language plpgsql stable as $$
declare
  v_owner text;
begin
  select g.owner into v_owner from weir_private.credit_grants g
  where g.live and not g.renews and g.expires_at <= at and g.owner <> all (passed)
    and g.remaining > (
      select coalesce(sum(p.amount), 0) from weir_private.credit_pins p
      where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at)
  order by g.expires_at limit 1;
  if not found then
    select w.owner into v_owner from weir_private.credit_watches w
    where w.due_at <= at and w.owner <> all (passed) order by w.due_at limit 1;
  end if;
  if not found then
    select s.owner into v_owner from weir_private.scheduled_credits s
    where s.is_waiting and s.starts_at <= at and s.owner <> all (passed)
    order by s.starts_at limit 1;
  end if;
  return coalesce(v_owner, weir_private.next_owner_to_bill(at, passed));
end
$$;

-- Records what is due, and says whether it did. An owner who is busy is left to their own write.
create function weir_private.sweep_owner(owner text) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_is_due boolean;
begin
  if weir_private.lock_owner_if_free(owner) is not true then
    return false;
  end if;
  select o.due_at <= v_now or exists (
    select from weir_private.credit_watches w
    where w.owner = sweep_owner.owner and w.due_at <= v_now)
  into v_is_due from weir_private.credit_owners o where o.owner = sweep_owner.owner;
  if v_is_due then
    perform weir_private.catch_up(owner, v_now);
  end if;
  return v_is_due or weir_private.bill_due_reports(owner, v_now)
    or weir_private.carry_new_terms(owner);
end
$$;

-- Sweeps one owner, so that it never holds two locks, and says whether it found one. Plans have a
-- turn of their own, since carrying one to all its subscribers must not hold up other upkeep.
create function weir_private.sweep_credits(at timestamptz, for_plans boolean default false)
returns boolean language plpgsql as $$
declare
  v_passed text[] := array[]::text[];
  v_owner text collate "C";
begin
  loop
    v_owner := case when for_plans then weir_private.next_subscriber_due(at, v_passed)
      else weir_private.next_owner_due(at, v_passed) end;
    exit when v_owner is null or weir_private.sweep_owner(v_owner);
    v_passed := v_passed || v_owner;
  end loop;
  return v_owner is not null;
end
$$;
