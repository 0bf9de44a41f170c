-- The roll-forward: how the balances at one instant became those at another.

create type weir.movement as (
  movement text,
  source text,
  amount numeric
);

comment on type weir.movement is
'One line of a roll-forward. Amounts are signed, so the lines before `closing` add up to it.
`source` is the category of what was added, or what paid for what was spent.';

-- One owner's lines, with several for the same movement and source.
create function weir_private.movements_of(
  owner text, bucket text, since timestamptz, until timestamptz
) returns setof weir.movement language plpgsql stable as $$
#variable_conflict use_variable
begin
  return query
  select edge.movement, null, weir.credit_balance(owner, bucket, edge.at - interval '1 us')::numeric
  from (values ('opening', since), ('closing', until)) edge (movement, at);

  return query
  select m.movement, m.source, sum(m.amount)::numeric
  from (
    select e.entry_id, e.kind, e.amount, e.category, e.rolled_over
    from weir_private.credit_entries e
    where e.owner = owner and e.bucket = bucket and e.created_at >= since and e.created_at < until
    union all
    select e.entry_id, e.kind, e.amount, e.category, e.rolled_over
    from weir_private.due_entries(owner) e
    where e.bucket = bucket and e.created_at >= since and e.created_at < until
  ) e, lateral (
    select case
      when e.kind in ('add', 'modify') and e.amount > 0 then 'added'
      when e.kind in ('deduct', 'modify', 'capture') then 'spent'
      else '{"allowance": "allowances", "overage": "overage", "expiry": "expired",
             "revoke": "revoked", "refund": "refunded", "transfer": "transferred",
             "set": "adjusted"}'::jsonb ->> e.kind
    end, e.category, e.amount + coalesce(e.rolled_over, 0)
    union all
    select 'allowances', null, -e.rolled_over where e.rolled_over is not null
    union all  -- What a grant or a funding entry paid moves from no source to that one.
    select 'spent', part.source, part.amount from (
      select case when g.from_allowance then 'allowance' else g.category end, d.amount
      from weir_private.credit_draws d
      join weir_private.credit_grants g on g.owner = owner and g.grant_id = d.grant_id
      where e.kind in ('deduct', 'modify', 'capture') and d.owner = owner
        and d.entry_id = e.entry_id
      union all
      select case e.kind when 'expiry' then 'expired' else e.kind end, -e.amount
      where e.kind in ('expiry', 'overage') and e.amount > 0
    ) paid (source, amount),
    lateral (values (paid.source, paid.amount), (null, -paid.amount)) part (source, amount)
  ) m (movement, source, amount)
  group by 1, 2;
end
$$;

-- The lines of all owners together, or of one.
create function weir_private.summed_movements(
  of_owner text, bucket text, since timestamptz, until timestamptz
) returns setof weir.movement language plpgsql stable as $$
begin
  if of_owner is not null then
    return query select * from weir_private.movements_of(of_owner, bucket, since, until);
    return;
  end if;
  return query
  select (m).movement, (m).source, sum((m).amount) from (
    select weir_private.movements_of(o.owner, bucket, since, until) as m
    from weir_private.credit_owners o
  ) lines group by 1, 2;
end
$$;

create function weir.credit_movements(
  since timestamptz, until timestamptz, bucket text default 'default', owner text default null
) returns setof weir.movement
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  if weir_private.valid_instant('until', until) < weir_private.valid_instant('since', since) then
    perform weir_private.bad_argument(
      'invalid_range', 'until must not be before since', '{"argument": "until"}');
  end if;
  until := least(until, weir_private.now() + interval '1 us');
  return query
  select line.movement, m.source, coalesce(m.amount, 0)
  from unnest(array[
    'opening', 'added', 'allowances', 'overage', 'spent', 'expired', 'revoked', 'refunded',
    'transferred', 'adjusted', 'closing']) with ordinality line (movement, place)
  left join weir_private.summed_movements(
    case when owner is not null then weir_private.valid_key('owner', owner) end collate "C",
    weir_private.bucket_or_default(bucket) collate "C", least(since, until), until
  ) m on m.movement = line.movement and m.amount <> 0
  order by line.place, m.source collate "C";
end
$$;

comment on function weir.credit_movements is
'A bucket''s roll-forward from `since` up to, but not including, `until` or now, over all owners or
one. Each movement has at least one line: opening, added, allowances, overage, spent, expired,
revoked, refunded, transferred, adjusted and closing. An entry counts when it was written.';
