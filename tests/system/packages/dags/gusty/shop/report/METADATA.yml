dependencies: [regions]
suffix_group_id: true
