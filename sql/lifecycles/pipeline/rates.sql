-- Rate limits on transitions. A hit that is spent inside the call goes with the caller's ROLLBACK,
-- so it can instead be spent on another connection, which hands over a signed receipt.

create table weir_private.receipt_secret (secret bytea primary key);

-- Makes the secret if there is none. Defining or restoring a lifecycle calls this under the
-- configuration lock, since a row made at install time would not survive a schema-only restore.
create function weir_private.ensure_receipt_secret() returns void
language sql as $$
  insert into weir_private.receipt_secret (secret)
  select uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())
  where not exists (select from weir_private.receipt_secret)
$$;

-- The key that a transition's hits count under. A call with no actor counts per subject. An unused
-- part stays as an empty one, or an actor could share a key with a subject of the same name.
create function weir_private.rate_key(
  lifecycle text, transition text, scope text, actor text, subject text
) returns text language sql stable as $$
  select s.rate_key_prefix || (
    select string_agg(':' || replace(replace(coalesce(part, ''), '%', '%25'), ':', '%3A'), '')
    from unnest(array[
      lifecycle, transition, scope, case when scope <> 'subject' then actor end,
      case when scope <> 'actor' or actor is null then subject end]) part)
  from weir.settings s
$$;

-- The transition's rate limits, each with its key for this actor and subject.
create function weir_private.rates_of(rule weir_private.transitions, actor text, subject text)
returns weir_private.rate_limit[] language plpgsql as $$
declare
  v_rate weir_private.transition_rate;
  v_limit weir_private.rate_limit;
  v_limits weir_private.rate_limit[];
begin
  foreach v_rate in array rule.rate_limits loop
    v_limit.key := weir_private.valid_key(
      'the rate limit key',
      weir_private.rate_key(rule.lifecycle, rule.transition, v_rate.scope, actor, subject));
    v_limit.max_hits := v_rate.max_hits;
    v_limit.per := v_rate.per;
    v_limit.cost := 1;
    v_limits := v_limits || v_limit;
  end loop;
  return v_limits;
end
$$;

-- The receipt for these values. `lapses` is an instant, in microseconds.
create function weir_private.sign_receipt(
  lifecycle text, subject text, transition text, actor text, version bigint, lapses bigint
) returns text language sql stable as $$
  select lapses || '.' || encode(sha256(secret || sha256(secret || convert_to(
    jsonb_build_array(lifecycle, subject, transition, actor, version, lapses)::text, 'UTF8'))),
    'hex')
  from weir_private.receipt_secret
$$;

-- A receipt that lasts a minute.
create function weir_private.new_receipt(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns text language sql
return weir_private.sign_receipt(
  lifecycle, subject, transition, actor, version,
  weir_private.microseconds(weir_private.now() + interval '1 minute'));

-- Raises unless the request's receipt was signed for it at this version, and has not lapsed.
create function weir_private.check_receipt(
  subject weir_private.subject, request weir_private.request, version bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_lapses bigint := substring(request.receipt from '^([0-9]{1,18})[.]')::bigint;
begin
  if request.receipt is distinct from weir_private.sign_receipt(
    subject.lifecycle, subject.subject, request.transition, request.actor, version, v_lapses
  ) then
    perform weir_private.bad_argument(
      'invalid_receipt', 'the receipt is not for this subject, transition, actor and version');
  elsif weir_private.microseconds(at) >= v_lapses then
    perform weir_private.bad_argument('invalid_receipt', 'the receipt has lapsed');
  end if;
end
$$;

-- Whether this transaction has locked windows of the transition. A second connection would wait for
-- it for ever, so further hits are spent here too. A caller that sets this gains nothing, since it
-- could as well ask for no receipt.
create function weir_private.has_own_hits(rule weir_private.transitions) returns boolean
language sql stable
return strpos(
  current_setting('pgweir.own_hits', true), array[(rule).lifecycle, (rule).transition]::text) > 0;

create function weir_private.note_own_hits(rule weir_private.transitions) returns void
language plpgsql as $$
begin
  perform set_config('pgweir.own_hits', concat(
    current_setting('pgweir.own_hits', true), array[rule.lifecycle, rule.transition]), true)
  where weir_private.has_own_hits(rule) is not true;
end
$$;

-- The denial of the transition's rate limits, if any. It checks the request's receipt if there is
-- one, and else spends the hits, but only for a write that nothing else has denied.
create function weir_private.rate_denials(
  subject weir_private.subject, request weir_private.request, rule weir_private.transitions,
  version bigint, at timestamptz, all_else_passed boolean
) returns jsonb language plpgsql as $$
declare
  v_spends boolean := all_else_passed and request.writes;
  v_rates weir_private.rate_limit[];
  v_result weir.rate_result;
begin
  if request.receipt is not null then
    perform weir_private.check_receipt(subject, request, version, at) where all_else_passed;
    return '[]'::jsonb;
  elsif v_spends and request.require_receipt and weir_private.has_own_hits(rule) is not true then
    -- The windows are not read, since a retried call's own hit may be what has filled them.
    return weir_private.denial(
      'receipt_required', 'spend its hits with weir.spend_transition_hits',
      jsonb_build_object('subject', subject.subject));
  elsif v_spends then
    perform weir_private.note_own_hits(rule);
  end if;

  v_rates := weir_private.rates_of(rule, request.actor, subject.subject);
  v_result := case
    when v_spends then weir_private.spend_all(v_rates)
    else weir_private.peek_rate_limits(v_rates)
  end;
  return case when v_result.ok then '[]'::jsonb
              else jsonb_build_array(weir_private.rate_denial(v_result)) end;
end
$$;

create type weir.hits_result as (
  ok boolean,
  receipt text,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.hits_result is '`receipt` is for weir.apply_transition, and lasts a minute.';

create function weir.try_spend_transition_hits(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns setof weir.hits_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_rule weir_private.transitions := weir_private.declared_transition(lifecycle, transition);
  -- The key as the row spells it, or would: the row itself may not be committed yet.
  v_subject text := (weir_private.lock_subject(
    lifecycle, weir_private.valid_key('subject', subject), locks => false)).subject;
  v_spent weir.rate_result;
  v_result weir.hits_result;
begin
  perform weir_private.valid_number('version', version, 0),
          weir_private.check_audit(actor, null);
  if v_rule.rate_limits is not null then
    v_spent := weir_private.spend_all(weir_private.rates_of(v_rule, actor, v_subject));
  end if;

  v_result.ok := v_spent.ok is not false;
  if v_result.ok then
    v_result.receipt :=
      weir_private.new_receipt(lifecycle, v_subject, transition, actor, version);
    v_result.denials := '[]';
  else
    v_result.denials := jsonb_build_array(weir_private.rate_denial(v_spent));
    v_result.retry_at := v_spent.retry_at;
  end if;
  return next v_result;
end
$$;

comment on function weir.try_spend_transition_hits is
'Like weir.spend_transition_hits, but returns a refusal as a row with `ok` false.';

create function weir.spend_transition_hits(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns setof weir.hits_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.hits_result;
begin
  select * into v_result
  from weir.try_spend_transition_hits(lifecycle, subject, transition, actor, version);
  if not v_result.ok then
    perform weir_private.refuse('WR004', v_result.denials -> 0);
  end if;
  return next v_result;
end
$$;

comment on function weir.spend_transition_hits is
'Counts a transition''s rate limit hits and returns a receipt, or raises WR004. Call it on a second
connection, with the `version` of the result that was denied as receipt_required, and commit.';
