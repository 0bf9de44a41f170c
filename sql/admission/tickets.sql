-- A ticket's life between admission and settlement: finding it, extending it, and forgetting it.

create type weir.ticket_term as (
  expires_at timestamptz,
  seconds_left double precision,
  lost_leases text[]
);

comment on type weir.ticket_term is
'When a ticket will lapse, how long that is from now, and the keys whose slot was taken from it.';

-- A ticket is remembered for a day after it lapses, for late settlements and for repeated calls.
create function weir_private.forgets_tickets_before(at timestamptz) returns timestamptz
language sql immutable
return weir_private.add_utc(at, interval '-1 day');

create function weir_private.ticket_status(
  is_settled boolean, expires_at timestamptz, at timestamptz
) returns text language sql immutable
return case when is_settled then 'settled' when expires_at <= at then 'lapsed' else 'open' end;

create view weir.tickets as
select
  ticket_id, owner, bucket, spender, hold_id, reserved, used as reported,
  weir_private.ticket_status(is_settled, expires_at, (select weir_private.now())) as status,
  expires_at
from weir_private.ticket
where expires_at > '-infinity';

comment on view weir.tickets is
'The tickets that are remembered. `status` is open, lapsed or settled. `reported` is the last report
or the settlement, in the ledger''s units. `ticket_id` is the half of a ticket that is no secret.';

-- Tickets are kept by their ids, so this is no function of one `owner` and its node.
create function weir.list_tickets(
  of_owner text, bucket text default 'default', status text default null,
  before_hold bigint default null, max_rows integer default 100
) returns setof weir.tickets
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_owner text collate "C" := weir_private.valid_key('of_owner', of_owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_max bigint := weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
begin
  if status not in ('open', 'lapsed', 'settled') then
    perform weir_private.bad_argument('invalid_status', 'status must be open, lapsed or settled');
  end if;
  return query select * from weir.tickets v
  where v.owner = v_owner and v.bucket = v_bucket
    and (list_tickets.status is null or v.status = list_tickets.status)
    and (before_hold is null or v.hold_id < before_hold)
  order by v.hold_id desc limit v_max;
end
$$;

comment on function weir.list_tickets is
'A page of a bucket''s rows of weir.tickets, newest first.';

-- The answer with the ticket, and with what has become of the ticket by `at`.
create function weir_private.with_ticket(
  answer weir.admission, ticket weir_private.ticket, at timestamptz
) returns weir.admission language plpgsql immutable as $$
begin
  answer.ticket := ticket.ticket_id || encode(uuid_send(ticket.secret), 'hex');
  answer.status := weir_private.ticket_status(ticket.is_settled, ticket.expires_at, at);
  answer.hold_id := ticket.hold_id;
  answer.expires_at := ticket.expires_at;
  answer.seconds_left := greatest(date_part('epoch', ticket.expires_at - at), 0);
  return answer;
end
$$;

-- The id in a ticket; null if it is not the text of one.
create function weir_private.id_of_ticket(ticket text) returns text
language sql immutable
return case when length(ticket) = 64 and ticket collate "C" !~ '[^0-9a-f]'
  then left(ticket, 32) end;

-- An id by which a ticket can be found again.
create function weir_private.id_from(seed bytea) returns text
language sql immutable
return encode(substr(sha256(seed), 1, 16), 'hex');

-- The id of a ticket that has left its own to the next use of its idempotency key.
create function weir_private.spare_ticket_id(secret uuid) returns text
language sql immutable
return weir_private.id_from(uuid_send(secret));

-- Locks and returns a ticket's row, or raises unknown_ticket. No message has the ticket, which is
-- a secret.
create function weir_private.lock_ticket_of(ticket text) returns weir_private.ticket
language plpgsql as $$
declare
  v_id text collate "C" := weir_private.id_of_ticket(ticket);
  v_ticket weir_private.ticket;
begin
  if ticket is null then
    perform weir_private.reject_null('ticket');
  elsif v_id is not null then
    v_ticket := weir_private.lock_ticket_row(v_id, right(ticket, 32)::uuid);
    if v_ticket.ticket_id is null then
      v_id := weir_private.spare_ticket_id(right(ticket, 32)::uuid);
      v_ticket := weir_private.lock_ticket_row(v_id);
    end if;
  end if;
  if v_ticket.ticket_id is null then
    perform weir_private.bad_argument(
      'unknown_ticket', 'this ticket was never issued, or lapsed more than a day ago');
  end if;
  return v_ticket;
end
$$;

-- Raises ticket_settled, and says how the ticket was settled.
create function weir_private.reject_settled_ticket(ticket weir_private.ticket) returns void
language sql as $$
  select weir_private.bad_argument(
    'ticket_settled', format('this ticket was already settled, as %s', figures), figures)
  from jsonb_build_object(
    'credits', ticket.used * coalesce(ticket.unit, 1), 'costs', ticket.costs) figures
$$;

create function weir.extend_admission(ticket text, ttl interval default '15 minutes')
returns setof weir.ticket_term
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  v_ticket weir_private.ticket := weir_private.lock_ticket_of(ticket);
  v_hold weir_private.credit_holds;
  v_now timestamptz;
  v_term weir.ticket_term;
begin
  if v_ticket.is_settled then
    perform weir_private.reject_settled_ticket(v_ticket);
  elsif v_ticket.hold_id is not null then
    v_hold := weir_private.lock_hold(v_ticket.owner, v_ticket.hold_id);
  end if;
  v_now := weir_private.now();
  if v_ticket.expires_at <= v_now then
    perform weir_private.bad_argument(
      'ticket_lapsed', 'this ticket lapsed at ' || weir_private.utc_text(v_ticket.expires_at));
  elsif v_ticket.hold_id is not null then
    perform weir_private.prolong_hold(v_hold, v_ttl, weir_private.now_for(v_hold.owner));
  end if;

  v_term.expires_at := greatest(v_ticket.expires_at, weir_private.add_utc(v_now, v_ttl));
  v_term.seconds_left := date_part('epoch', v_term.expires_at - v_now);
  v_term.lost_leases := array(
    select s.key from jsonb_to_recordset(v_ticket.slots) s (key text, token bigint)
    where not weir.renew_lease(s.key, s.token, v_term.expires_at - v_now));
  v_ticket.expires_at := v_term.expires_at;
  v_ticket.sweep_at := case when v_ticket.sweep_at is not null then v_term.expires_at end;
  perform weir_private.save_ticket(v_ticket);
  return next v_term;
end
$$;

comment on function weir.extend_admission is
'Keeps an open ticket, with its hold and its slots, for at least `ttl` from now. Raises
unknown_ticket, ticket_settled or ticket_lapsed.';

create function weir.renew_admission(ticket text, ttl interval default '15 minutes')
returns setof weir.ticket_term
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set lock_timeout = '250ms' as $$
begin
  return query select * from weir.extend_admission(ticket, ttl);
end
$$;

comment on function weir.renew_admission is
'weir.extend_admission for a loop that keeps many tickets alive. It waits at most 250 ms for a lock,
so that one busy owner cannot make the other tickets lapse.';

-- Deletes one batch of tickets that need not be kept, and returns how many. Holds and slots lapse
-- by themselves.
create function weir_private.sweep_tickets(at timestamptz) returns bigint
language sql as $$
  with forgotten as (
    delete from weir_private.ticket where ticket_id = any (array(
      select ticket_id from weir_private.ticket
      where expires_at <= weir_private.forgets_tickets_before(at)
      order by expires_at limit 1000 for update skip locked))
    returning 1
  )
  select count(*) from forgotten
$$;
