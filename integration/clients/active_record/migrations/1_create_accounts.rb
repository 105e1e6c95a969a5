class CreateAccounts < ActiveRecord::Migration[6.1]
  def change
    create_table :accounts do |table|
      table.string :name, null: false
      table.integer :balance, null: false, default: 0
      table.jsonb :details
      table.timestamps
    end
  end
end
