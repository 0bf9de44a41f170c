create type weir.credit_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.credit_result is
'`requested` is the signed change. `available` is what the bucket had when the guard decided, less
open holds. `balance` is what the call left. `entry_id` is null if no entry was written. `denials`
has every reason for a refusal, and `retry_at` is when they will all have lifted, if that is
known.';

create function weir_private.new_credit_result(
  ok boolean, entry_id bigint, requested bigint, available bigint, minimum_balance bigint,
  balance bigint, replayed boolean default false, denials jsonb default '[]',
  retry_at timestamptz default null
) returns weir.credit_result language sql immutable
return row(
  ok, entry_id, requested, available, minimum_balance, balance, replayed, denials, retry_at);

-- A stored result, in the type of `shape` and marked as replayed.
create function weir_private.as_replay(shape anyelement, result jsonb) returns anyelement
language sql stable as $$
  select jsonb_populate_record(shape, '{"denials": []}' || result || '{"replayed": true}')
$$;

-- The value as a bigint. Raises balance_overflow where the cast would raise an error with no code.
create function weir_private.checked_bigint(value numeric) returns bigint
language plpgsql immutable as $$
begin
  if value not between -9223372036854775808 and 9223372036854775807 then
    perform weir_private.bad_argument(
      'balance_overflow', 'the change would take the balance out of the range of bigint');
  end if;
  return value::bigint;
end
$$;

-- Numbers of opposite signs cannot overflow, which spares most deductions that check.
create function weir_private.checked_sum(balance bigint, change bigint) returns bigint
language sql immutable
return case
  when (balance < 0) <> (change < 0) then balance + change
  else weir_private.checked_bigint(balance::numeric + change)
end;
