-- Changes to the tables of sql/credits.

alter table weir_private.credit_holds add column holder text;

alter table weir_private.credit_entries
add constraint entry_changes_the_balance check (amount <> 0) not valid;

alter table weir_private.credit_draws
add constraint draw_changes_the_grant check (amount <> 0) not valid;

alter table weir_private.credit_holds
add constraint capture_is_not_negative check (captured >= 0) not valid,
add constraint settled_hold_has_answer check ((captured is null) = (settlement is null)) not valid;

alter table weir_private.credit_pins
add constraint reservation_is_positive check (amount > 0) not valid;

alter table weir_private.credit_currencies
add constraint scale_fits_bigint check (scale between 0 and 18);
