-- The rates and slots that a request meets because of its owner's plan.

-- The key of one owner's, or one spender's, window or slots under a plan. It leaves out the plan's
-- own name, so what was used still counts after a change of plan.
create function weir_private.planned_key(name text, owner text, spender text[]) returns text
language sql stable
return 'weir:plan:' || name || ':' || case
  when length((owner || spender)::text) <= 170 then (owner || spender)::text
  else weir_private.hashed_path(owner || spender)
end;

-- The name in such a key; null for any other key.
create function weir_private.planned_name(key text) returns text
language sql immutable
return case when starts_with(key, 'weir:plan:') then split_part(key, ':', 3) end;

-- A limit's or a denial's figures, with its `name` if it has one.
create function weir_private.with_name(figures jsonb) returns jsonb
language sql immutable
return case when weir_private.planned_name(figures ->> 'key') is null then figures
  else jsonb_set(figures, '{name}', to_jsonb(weir_private.planned_name(figures ->> 'key'))) end;

-- Returns the costs, or raises unless each is for one of `known`, or for a rate of some plan. A
-- service need not know which of those its customer's plan has.
create function weir_private.valid_costs(costs jsonb, known text[]) returns jsonb
language plpgsql stable as $$
begin
  if jsonb_typeof(costs) = 'object' and costs - known <> '{}' then
    known := known || array(select unnest(p.rate_names) from weir_private.plans p);
  end if;
  return weir_private.valid_item(costs, known);
end
$$;

-- The needs with those of the owner's plan, in lock order.
create function weir_private.with_plan(needs weir_private.needs, costs jsonb)
returns weir_private.needs language plpgsql stable as $$
declare
  v_credits weir_private.credit_need := needs.credits;
  v_limit record;
  v_slot weir_private.slot_need;
  v_names text[] := array[]::text[];
begin
  if costs is null and not weir_private.has_subscribed(v_credits.owner) then
    return needs;
  end if;
  for v_limit in
    select l.*, weir_private.planned_key(l.name, v_credits.owner, matching) as key
    from weir_private.limits_of(v_credits.owner) l,
         weir_private.spenders_matching(v_credits.spender, l.prefix) matching
    where l.kind <> 'values'
  loop
    if v_limit.kind = 'rates' then
      v_names := v_names || v_limit.name;
      needs.rates := needs.rates || weir_private.valid_rate_limit(
        v_limit.key, v_limit.max, v_limit.per, weir_private.whole_number(costs, v_limit.name));
    else
      select v_limit.key, v_limit.max into v_slot.key, v_slot.slots;
      needs.leases := needs.leases || v_slot;
    end if;
  end loop;
  if costs <> 'null' then
    costs := weir_private.valid_costs(costs, v_names);
  end if;
  if v_names <> '{}' then
    needs.rates := weir_private.merged_rate_limits(needs.rates);
  end if;
  if v_slot.key is not null and cardinality(needs.leases) > 1 then
    needs.leases := array(select l from unnest(needs.leases) l order by l.key);
  end if;
  return needs;
end
$$;
