//! The one list of cases, from which both the tests and the table that they look into are made.
//!
//! A case that is missing here is dead code, which the compiler reports.

#[doc(hidden)]
#[macro_export]
macro_rules! __conformance_cases {
    ($callback:path, $argument:tt) => {
        $callback! { $argument
            atomics {
                each_operation_returns_the_old_value
                a_wrong_offset_or_right_changes_nothing
                peers_and_the_owner_never_draw_the_same_ticket
            }
            budgets {
                both_sides_send_100_mib_before_they_receive
                an_empty_queue_admits_any_size
                a_flood_makes_the_sender_wait_and_loses_nothing
                only_messages_wait_for_credit
                flush_waits_for_the_application_only_past_the_budget
                a_flooder_does_not_starve_another_peer
            }
            calls {
                replies_find_their_calls_in_any_order
                a_reply_is_no_message_for_a_wildcard
                a_dropped_request_tells_its_caller
                a_call_dropped_at_each_poll_leaves_nothing_behind
                a_dropped_recv_request_leaves_the_call_open
                a_call_in_hand_is_answered_whichever_side_closes
            }
            cancellation {
                a_dropped_receive_puts_its_message_back_in_place
                a_dropped_receive_hands_over_to_a_waiting_one
                a_receive_dropped_at_each_poll_loses_nothing
                a_send_dropped_at_each_poll_is_whole_or_absent
                an_abandoned_get_touches_no_freed_memory
                an_abandoned_put_sends_no_freed_memory
                a_forgotten_receive_or_send_harms_no_other
                a_dropped_flush_or_atomic_confuses_no_later_one
            }
            closing {
                the_reader_gets_the_data_and_then_closed
                a_closed_endpoint_refuses_every_operation
                close_waits_for_payloads_that_the_peer_has_no_room_for
                both_sides_keep_receiving_while_they_close
                closing_loses_nothing_that_the_peer_had_sent
                close_lets_puts_and_gets_in_flight_finish
                dropping_the_last_handle_closes_in_good_order
                close_fails_when_a_dropped_peer_can_never_read
                a_dropped_close_goes_on
                what_a_close_leaves_unmatched_fails
            }
            connecting {
                both_ends_describe_the_connection
                the_accepting_side_may_speak_first
                a_worker_connects_to_itself
                a_listener_streams_simultaneous_connects
                endpoints_outlive_their_listener_and_worker_handles
                a_busy_port_is_a_clear_error
                a_dropped_connect_or_accept_harms_no_other
            }
            context {
                a_region_and_its_locks_serve_the_peers_of_every_worker
                a_shared_port_deals_in_turn_and_outlives_its_first_listener
                memory_of_another_context_is_pinned_anew
            }
            counters {
                messages_bytes_and_protocols_are_counted
                a_worker_sums_its_endpoints_past_and_present
            }
            datagrams {
                every_length_up_to_the_limit_keeps_its_bounds
                an_unread_flood_blocks_nothing
                a_waiting_receive_ends_with_its_endpoint
            }
            failure {
                a_dead_peer_ends_every_operation
                what_arrived_stays_readable_and_other_peers_go_on
                a_worker_receive_outlives_the_sender_that_it_matched
                a_gap_left_by_a_death_is_an_error_and_never_skipped
                streams_of_messages_and_endpoints_end_after_one_error
                a_frozen_peer_times_out
                without_liveness_a_frozen_peer_may_thaw
            }
            in_place {
                parts_of_a_buffer_are_sent_and_filled_in_place
                a_payload_that_has_come_back_can_be_changed
                a_receive_fills_its_range_of_a_region_and_no_more
                a_dropped_receive_into_a_region_loses_nothing_and_frees_the_region
                many_messages_are_received_in_one_call
            }
            isolation {
                a_workers_receive_passes_a_sender_that_froze_in_mid_message
                handlers_call_back_while_calls_fill_both_send_budgets
                calls_beyond_both_header_budgets_are_all_answered
                unread_messages_and_unserved_calls_stop_nothing_else
                stalled_byte_streams_stop_nothing_else_and_lose_nothing
                a_narrowed_writer_goes_on_when_the_other_streams_have_been_read
            }
            lifecycle {
                an_abort_fails_both_sides_with_its_reason
                an_abort_frees_memory_from_a_frozen_peer_and_tells_it_later
                a_shutdown_delivers_everything_and_ends_the_workers_receives
                a_shutdown_stops_a_peer_that_sends_to_a_dropped_endpoint
                a_payload_comes_back_from_a_peer_that_has_stopped_reading
                a_huge_payload_comes_back_by_the_end_of_the_endpoint
                a_shutdown_fails_a_connect_that_has_begun
                a_closed_listener_ends_its_accepts_and_spares_its_endpoints
                a_stream_of_requests_is_served_until_the_close
                a_peers_id_tells_a_restart_from_a_reconnect
                a_patient_connect_waits_for_a_peer_that_is_starting
                a_worker_on_its_own_thread_serves_while_its_owner_computes
            }
            locks {
                puts_under_a_lock_reach_the_next_holder
                waiters_are_served_in_order_and_readers_together
                slots_and_regions_lock_apart_and_need_rights
                waiting_for_a_lock_makes_no_traffic
                a_cancelled_waiter_blocks_nobody
                a_dead_holder_passes_the_lock_on_with_a_warning
                revoking_a_region_refuses_its_waiters
            }
            matching {
                all_64_bits_of_a_tag_count
                a_mask_takes_the_earliest_message_that_fits
                the_earliest_receive_wins_whatever_its_kind
                the_first_poll_fixes_the_place_in_line
                waiting_sends_keep_their_places
                an_endpoint_hears_one_peer_and_a_worker_all
                the_last_of_2000_is_delivered_first
                long_queues_match_in_reverse
            }
            messages {
                every_threshold_in_both_directions
                lone_messages_around_each_buffer_size
                sizes_keep_their_order_at_any_eager_limit
                other_settings_change_no_result
                a_burst_completes_in_silence
                many_large_transfers_overlap
                every_kind_of_memory_is_sent
                a_reused_address_sends_its_new_bytes
                held_messages_never_change
                recv_into_fills_the_buffer_given
                a_short_buffer_leaves_the_message_queued
                a_message_over_the_peers_limit_fails_alone
                a_vectored_send_is_one_message
                a_matched_send_waits_for_a_receive
                probe_looks_and_try_recv_takes
                a_discarded_message_never_moves_and_its_tag_goes_on
            }
            reentrancy {
                a_payloads_drop_may_call_the_worker
                a_waker_may_call_the_worker
            }
            refusals {
                wrong_rights_and_bounds_write_nothing
                a_revoked_key_opens_nothing_even_at_the_same_address
                dropping_a_region_revokes_it
                a_refusal_harms_no_message
                revoking_under_fire_gives_back_quiet_memory
                a_key_of_another_worker_opens_nothing
                a_damaged_key_gains_no_rights_and_no_room
            }
            regions {
                put_and_get_at_every_threshold
                both_sides_put_and_get_at_once
                local_ranges_are_sources_and_destinations
                a_message_after_a_put_sees_its_bytes
                a_notice_arrives_after_its_put
                thousands_of_scattered_blocks_take_one_await
                any_bytes_are_exposed_read_only
                foreign_memory_is_exposed_in_place
                one_key_serves_peers_that_come_later
            }
            streams {
                a_sink_feeds_a_stream_until_the_close
                a_workers_stream_outlives_peers_and_loses_nothing_when_dropped
                bytes_cross_both_ways_in_uneven_pieces
                a_half_closed_byte_stream_still_reads
                byte_streams_pair_up_by_tag_and_order
                an_unread_byte_stream_holds_up_its_writer
                writing_to_a_dropped_byte_stream_fails_and_blocks_nothing
                a_byte_stream_that_is_shut_down_survives_its_writer
                a_shutdown_waits_for_no_other_message_once_the_stream_is_read
                a_shutdown_fails_if_the_bytes_are_lost
                a_sink_that_is_closed_again_covers_its_later_messages
            }
            threads {
                tasks_share_one_endpoint_for_everything
                futures_outside_any_task_send_and_receive_bursts
                racing_and_cancelling_receivers_get_each_message_once
                a_plain_thread_uses_an_endpoint_without_tokio
            }
            transfers {
                blocks_of_any_size_land_in_their_places_before_the_notice
                a_block_out_of_bounds_is_named_and_nothing_moves
                a_dropped_or_cancelled_transfer_withdraws_what_has_not_started
                a_short_get_and_a_cancellation_wait_for_no_long_transfer
                a_grant_opens_its_ranges_with_its_rights_and_nothing_else
                nothing_lands_once_a_grant_is_revoked_under_fire
            }
            waiting {
                an_idle_endpoint_does_not_wake
                ping_pong_across_threads_never_stalls
                a_send_that_is_always_ready_still_yields
                a_link_sleeps_again_after_each_burst
                an_endpoint_closes_when_it_is_dropped_after_a_burst
                a_small_message_does_not_wait_for_a_large_one
                a_worker_is_dropped_at_once_after_heavy_traffic
            }
        }
    };
}
