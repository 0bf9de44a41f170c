create table weir_private.settings (
  only_row boolean primary key default true constraint settings_has_one_row check (only_row),
  max_reason_length integer not null default 1000,
  rate_key_prefix text not null default 'weir',
  keep_finished_jobs interval not null default '1 day'
);

insert into weir_private.settings (only_row) values (true);

create view weir.settings as
select max_reason_length, rate_key_prefix, keep_finished_jobs from weir_private.settings;

comment on view weir.settings is 'What weir.configure has set.';

create function weir.configure(
  max_reason_length integer default null,
  rate_key_prefix text default null,
  keep_finished_jobs interval default null
) returns weir.settings
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_settings weir.settings;
begin
  if max_reason_length not between 1 and 100000 then
    perform weir_private.bad_argument(
      'invalid_setting', 'max_reason_length must be between 1 and 100000');
  end if;

  update weir_private.settings s
  set max_reason_length = coalesce(configure.max_reason_length, s.max_reason_length),
      rate_key_prefix = weir_private.valid_name(
        'rate_key_prefix', coalesce(configure.rate_key_prefix, s.rate_key_prefix)),
      keep_finished_jobs = weir_private.valid_duration(
        'keep_finished_jobs', coalesce(configure.keep_finished_jobs, s.keep_finished_jobs))
  returning s.max_reason_length, s.rate_key_prefix, s.keep_finished_jobs into v_settings;
  return v_settings;
end
$$;

comment on function weir.configure is
'Sets the longest reason that a lifecycle call accepts, the prefix of the rate limit keys that
transitions use, and how long the sweep leaves completed and skipped jobs. What is left out stays as
it was. Returns the settings.';

create function weir_private.valid_reason(reason text) returns text
language plpgsql stable as $$
begin
  return weir_private.valid_text(
    'reason', reason, (select s.max_reason_length from weir_private.settings s));
end
$$;
