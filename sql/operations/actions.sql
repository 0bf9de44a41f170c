-- The log of operators' actions. It also makes an action safe to ask for twice: each has a number
-- among those on its target, and a number is taken only once.

create view weir.operator_actions as
select topic, target, number, acted_at, actor, outcome from weir_private.operator_actions;

comment on view weir.operator_actions is 'What weir.record_action has stored.';

create function weir.record_action(topic text, target text, number bigint, actor text, outcome text)
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  insert into weir_private.operator_actions (acted_at, number, topic, target, actor, outcome)
  values (
    weir_private.now(), weir_private.valid_number('number', number, 1),
    weir_private.valid_name('topic', topic), weir_private.valid_key('target', target),
    weir_private.valid_key('actor', actor), coalesce(outcome, ''))
  on conflict do nothing;
  if not found then
    perform weir_private.bad_argument('already_acted', format(
      'someone has acted on %s %s meanwhile', topic, weir_private.quoted(target)));
  end if;
end
$$;

comment on function weir.record_action is
'Logs what a person did, in the transaction that does it. `number` is one more than the target''s
last, as it was when the person was asked. If that is taken, as by a second press or by a colleague,
it raises `already_acted`, which undoes the transaction.';
